"""Episodes on the nodes of a Ray cluster."""

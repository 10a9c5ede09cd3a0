"""Playing episodes on the nodes of a Ray cluster."""

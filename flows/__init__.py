"""The Prefect side: the flow, its server, its results and its artifacts."""

"""Ray: a worker type for Prefect."""

"""AzureML: a worker type for Prefect, whose jobs form a Ray cluster."""

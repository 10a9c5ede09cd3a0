"""The worker type `azureml`."""

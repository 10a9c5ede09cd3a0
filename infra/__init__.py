"""The services that Rollyard runs on: stores, Redis, MPI, Ray, AzureML and Kubernetes."""

"""MPI: the communicator between ranks, their launcher, and a worker type for Prefect."""

"""MPI: a team of ranks, their launcher, and a worker type for Prefect."""

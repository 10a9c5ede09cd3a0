"""Steps on MPI ranks: the job that starts the ranks, and its messages to them."""

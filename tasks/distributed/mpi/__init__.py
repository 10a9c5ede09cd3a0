"""Steps on MPI ranks, as the job that starts the ranks sees them."""

"""Steps on MPI ranks: the job that starts them, the ranks, and the line between the two."""

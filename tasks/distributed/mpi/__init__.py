"""Steps on MPI ranks: starting the ranks, and collecting experience on them."""

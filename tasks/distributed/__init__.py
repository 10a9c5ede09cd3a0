"""Ways to spread a step over several processes: MPI ranks, Ray nodes, and actors."""

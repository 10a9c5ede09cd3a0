"""A package, so that its servers and workers stop with its last test, and free the cores."""

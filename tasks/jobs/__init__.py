"""One process's work on a run: whose turn it is, and staying stoppable. Start at `job.py`."""

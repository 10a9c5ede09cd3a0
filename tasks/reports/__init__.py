"""One HTML page for some runs. Start at `study.py`, which holds all that the page says."""

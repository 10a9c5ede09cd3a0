"""Several runs as one flow, each in a process of its own. Start at `flow.py`."""

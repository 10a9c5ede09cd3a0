"""A parent's dealings with work pools. Start at `supervisor.py`."""

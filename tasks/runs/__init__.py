"""A run in a store: its state, its lease, its snapshots and its upkeep. Start at `run.py`."""

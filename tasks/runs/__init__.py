"""A run in a store: its state, its lease, lookup by name, gc and verify. Start at `run.py`."""

"""Building, stepping, checking and restoring environments. Start at `vec_env/interface.py`."""

"""The stored formats. Start at `commits.py`, and then `manifests.py`."""

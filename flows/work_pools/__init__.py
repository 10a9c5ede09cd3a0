"""Steps on Prefect work pools, as a run's parent sees them. Start at `supervisor.py`."""

"""Everything that uses Prefect: flows, deployments, pools and servers. Start at `pipeline.py`."""

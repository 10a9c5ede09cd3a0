"""From a request to a checked plan, and from the plan to a run. Start at `run_plan.py`."""

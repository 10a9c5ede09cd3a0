"""Groups: the runs of several seeds and recipes, under one name. Start at `group.py`."""

"""What the train step keeps warm, and its checkpoints. Start at `training.py`."""

"""The trainer that stays warm between rounds, and its checkpoints. Start at `training.py`."""

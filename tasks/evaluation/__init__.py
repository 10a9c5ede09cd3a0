"""Episodes of a frozen policy: for scores, rollouts and videos. Start at `scoring.py`."""

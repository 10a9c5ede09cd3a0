"""What the flows in `deployed.py` do on a worker, away from the user's folder and terminal."""

"""What a deployment's flow does on a pool, far from the user's folder and terminal."""

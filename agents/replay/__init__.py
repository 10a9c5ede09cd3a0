"""The replay buffer of the off-policy agents."""

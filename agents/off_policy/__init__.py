"""What SAC and DQN share: their settings, the loop around the replay, and compiled updates."""

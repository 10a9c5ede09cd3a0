"""The DeepMind Control Suite, with backgrounds that distract."""

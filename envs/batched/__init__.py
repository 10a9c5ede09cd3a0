"""Batched simulators: Gymnasium's `VectorEnv`s, and envpool's."""

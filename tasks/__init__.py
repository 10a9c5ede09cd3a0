"""The five steps as plain functions, their config, and what they leave in a store."""

"""Agents, and the parts that they share. Only some modules here import Keras."""

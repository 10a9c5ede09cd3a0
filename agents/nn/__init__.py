"""The network kit that all agents share. Only some modules here import Keras."""

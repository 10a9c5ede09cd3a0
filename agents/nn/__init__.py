"""The network kit that all agents share. `network.py` is the place to start.

Only the modules for learning import Keras, so a policy that reads vectors acts without it.
"""

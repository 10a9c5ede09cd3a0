"""The network kit that all agents share. `network.py` is the place to start.

Keras is imported by `backend`, `optimizers`, `sgd`, `parallel_sgd` and `policy_gradient` only, so
a policy that reads vectors acts without it.
"""

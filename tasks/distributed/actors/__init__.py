"""Training with actors. `experience.py` is the trainer's side, and `actor.py` an actor's.

The trainer gives each actor one assignment at a time, and keeps the state that the actor had after
its last accepted batch. So an actor holds nothing that cannot be made again.
"""

"""One trainer and many actors. Start at `experience.py` for the one, and `actor.py` for the rest.

The trainer gives each actor one assignment at a time, and keeps the state that the actor had after
its last batch that counted. So an actor holds nothing that cannot be made again.
"""

"""The model registry, and the gate that guards production. Start at `promotion.py`."""

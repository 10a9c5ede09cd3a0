"""The model registry. `promotion.py` moves a model's production, and `gate/` guards it."""

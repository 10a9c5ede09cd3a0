"""Meta Learning Shared Hierarchies (Frans et al., 2017)."""

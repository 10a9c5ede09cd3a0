"""Soft actor-critic (Haarnoja et al., 2018), with the critics of XQC (Palenicek et al., 2025)."""

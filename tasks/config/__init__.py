"""A run's config: the model, and reading it from presets, files and overrides."""

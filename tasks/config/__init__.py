"""The config: its sections, and loading it from presets and files. Start at `run_config.py`."""

"""The worker type `ray`."""

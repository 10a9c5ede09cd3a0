"""Building, stepping, checking and restoring environments."""

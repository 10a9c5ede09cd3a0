"""What every layer shares: errors, seeds, protocols and the base of the config."""

"""The public functions. Each imports what it needs late, so that bad input is refused quickly."""

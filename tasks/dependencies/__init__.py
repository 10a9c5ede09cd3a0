"""The code, files and variables that a run depends on: finding, storing and comparing them."""

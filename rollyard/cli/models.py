"""The commands of the model registry and its gate."""

COMMANDS = ()

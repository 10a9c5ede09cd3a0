"""The command that exports policies and episodes."""

COMMANDS = ()

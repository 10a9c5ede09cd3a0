"""The command that writes a report."""

COMMANDS = ()

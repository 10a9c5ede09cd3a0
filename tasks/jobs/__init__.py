"""One process's part in a run: its context, heartbeat, watchdog, signals and progress."""

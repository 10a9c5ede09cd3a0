"""Sets a Prefect server up: `rollyard deploy` and `rollyard up`."""

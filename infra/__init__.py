"""What Rollyard runs on."""

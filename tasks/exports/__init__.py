"""Policies and episodes in forms that need nothing of Rollyard's."""

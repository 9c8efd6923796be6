"""Saved values that wait for objects which are attached after the restore."""

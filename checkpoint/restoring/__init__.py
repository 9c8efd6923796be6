"""Restoring: match, plan and check everything, and only then change live objects."""

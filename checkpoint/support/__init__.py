"""Helpers that know nothing of checkpoints: threads, the cycle collector and message text."""

"""Pairing live objects with saved nodes. Nothing here changes either graph."""

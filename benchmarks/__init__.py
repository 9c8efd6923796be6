"""`make bench`: our speed and memory beside the peers'. docs/performance.md has the method."""

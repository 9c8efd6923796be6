"""The graph of a checkpoint: its nodes, patterns of paths, and edits."""

"""An open checkpoint with its graph, as it looks after recipes and renames."""

"""The steps of a plan: how each kind of object gets a value that cannot be read in place."""

"""From a path as people give it to an open checkpoint. Every call that reads begins here."""

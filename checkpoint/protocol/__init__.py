"""The adapter protocol, which is all that the core knows of other libraries' types."""

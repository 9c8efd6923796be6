"""The objects in memory: their adapters, the walk over them, and the values they hold."""

"""The processes of a distributed job, and how they agree on a save or a restore."""

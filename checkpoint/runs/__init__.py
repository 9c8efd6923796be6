"""A folder of saves: listing them, resuming from one, and deleting those no longer wanted."""

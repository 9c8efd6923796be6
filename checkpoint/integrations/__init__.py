"""Lightning and transformers. Each module imports its framework, so this one imports neither."""

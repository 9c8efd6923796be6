"""Live and saved object graphs. This layer knows nothing of files."""

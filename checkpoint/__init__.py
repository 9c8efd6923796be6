"""Checkpoints in TensorFlow's format, without TensorFlow. docs/api.md describes each name."""

import lazy_loader

# The public names are listed in __init__.pyi. Each module is imported on first use, so that
# reading one tensor starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""The `ckpt` command: a thin layer of rendering over the library."""

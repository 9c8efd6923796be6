"""Keras's files: HDF5 in its old and new layouts, and the `.keras` archive around the new one."""

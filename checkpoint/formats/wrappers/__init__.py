"""Zip, tar and gzip files whose members are checkpoints of other formats."""

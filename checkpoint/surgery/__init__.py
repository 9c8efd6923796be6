"""From file to file: converting, averaging and comparing checkpoints of any format."""

from checkpoint.surgery.comparing import diff
from checkpoint.surgery.converting import average, convert

__all__ = ["average", "convert", "diff"]

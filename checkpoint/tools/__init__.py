"""From file to file: converting, averaging and comparing checkpoints of any format."""

from checkpoint.tools.comparison import diff
from checkpoint.tools.conversion import average, convert

__all__ = ["average", "convert", "diff"]

"""How much memory a few stored bytes may stand for."""

MAX_DEFLATE_RATIO = 1032
# A tensor may always be this large, however few bytes it is made from.
ALWAYS_AFFORDABLE = 1 << 24


def affordable(stored: int) -> int:
    """Return the most bytes of memory that may be made from `stored` bytes."""
    return max(ALWAYS_AFFORDABLE, MAX_DEFLATE_RATIO * stored)

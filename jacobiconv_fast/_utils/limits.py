"""The largest inputs that the kernels can index, and the check that rejects larger ones."""

from numbers import Integral

# Nodes and edges are numbered in 32 bits, of which the CPU's layout takes four from the nodes.
MAX_NODES = 2**28
MAX_EDGES = 2**31 - 2**16
MAX_K = 2048


def check_count(name: str, value: int, limit: int) -> int:
    """Return `value` as an int, if it is an integer from 0 to `limit`."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 0 <= value <= limit:
        raise ValueError(f"{name} must be from 0 to the limit of {limit:,}, not {value:,}")
    return int(value)

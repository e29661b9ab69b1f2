"""How a long job reports to its caller."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Is told the stage of a load, and how much of it is done, out of how much."""

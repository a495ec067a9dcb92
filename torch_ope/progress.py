"""How long work reports its progress."""

from collections.abc import Callable

Advance = Callable[[float], None]
"""Is told of each part of a stage that is done."""

Stage = Callable[[str, float], Advance]
"""Opens a stage of work from its name and size."""

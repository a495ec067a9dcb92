"""What users can set for reading a log."""

from dataclasses import dataclass
from typing import Any

from torch_ope.options.validation import Options, check_choice, check_flag, check_number


@dataclass(frozen=True, kw_only=True)
class LogOptions(Options):
    """How to read a log, and what settles it where it could mean two things.

    Args:
        env: A Gymnasium id. It supplies spaces and a time limit where files lack them, and runs any rollouts.
        columns: A table's columns, where their names are not the usual ones: {observations: [x, v], ...}.
        starts: A file of the states to value from, or "env" to draw them. By default, the episodes' first.
        time_limit: Episodes of this many steps were cut, even if marked as terminated. 0: the marks are true.
        autoreset: Whether a vector environment's false row follows each episode. By default it is detected.
        actions: scaled if they are stored in [-1, 1], clip if before clipping, or as-is.
        observations: as-is to use them even if they look normalised or shuffled.
    """

    env: str | None = None
    columns: dict[str, Any] | None = None
    starts: Any = None
    time_limit: int | None = None
    autoreset: bool | None = None
    actions: str = "auto"
    observations: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("time_limit", self.time_limit, 0, whole=True)
        check_flag("autoreset", self.autoreset)
        check_choice("actions", self.actions, ("auto", "scaled", "clip", "as-is"))
        check_choice("observations", self.observations, ("auto", "as-is"))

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
        starts: A file of the states to value from, "env" to draw them, or "first" for the episodes' first.
        time_limit: Episodes of this many steps were cut, even if marked as terminated. 0: the marks are true.
        autoreset: Whether a vector environment's false row follows each episode. By default it is detected.
        breaks: What it means where a row does not follow from the one before: resets, or lost rows.
        repeats: keep to count rows and episodes that look like copies, as a deterministic task's may.
        actions: scaled if they are stored in [-1, 1], clip if before clipping, or as-is.
        observations: as-is to use them even if they look normalised or shuffled.
    """

    env: str | None = None
    columns: dict[str, Any] | None = None
    starts: Any = None
    time_limit: int | None = None
    autoreset: bool | None = None
    breaks: str = "auto"
    repeats: str = "auto"
    actions: str = "auto"
    observations: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("time_limit", self.time_limit, 0, whole=True)
        check_flag("autoreset", self.autoreset)
        check_choice("breaks", self.breaks, ("auto", "resets", "lost"))
        check_choice("repeats", self.repeats, ("auto", "keep"))
        check_choice("actions", self.actions, ("auto", "scaled", "clip", "as-is"))
        check_choice("observations", self.observations, ("auto", "as-is"))

    def sets(self, name: str) -> bool:
        """Whether the user has given that option a value."""
        value = getattr(self, name)
        return value != "auto" if isinstance(value, str) else value is not None

    @property
    def gives_starts(self) -> bool:
        """Whether the start states come from outside the log."""
        return self.starts != "first" if isinstance(self.starts, str) else self.starts is not None

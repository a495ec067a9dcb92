"""Checkpoints as they appear in a folder."""

import time
from collections.abc import Callable
from pathlib import Path

from torch_ope.errors import InputError
from torch_ope.policies.runs import checkpoints_in

# A file is whole once it has not changed for this long. One that then fails is reported after the second.
_SETTLED, _PATIENCE = 1.0, 10.0

_Stamp = tuple[int, int]


def _stamps(folder: Path) -> dict[Path, _Stamp]:
    """Files can vanish at any moment, where a run keeps only its latest ones."""
    found = {}
    for path in folder.glob("*"):
        try:
            status = path.stat()
        except OSError:
            continue
        if path.is_file():
            found[path] = status.st_size, status.st_mtime_ns
    return found


class NewCheckpoints:
    """Keeps track of which checkpoints in a folder are whole and still to be evaluated.

    `say` is told once of each thing that is being waited for. `failures` are the files that were refused.
    """

    def __init__(self, folder: Path, say: Callable[[str], None]) -> None:
        if folder.is_file():
            raise InputError(folder, "this is a file", "Give the folder that checkpoints are saved in")
        self._folder, self._say, self._said = folder, say, set[str]()
        self._since: dict[Path, tuple[_Stamp, float]] = {}
        self._taken: dict[Path, _Stamp] = {}
        self._retry: dict[Path, dict[Path, _Stamp]] = {}
        self.failures: dict[Path, InputError] = {}
        self.busy = False

    def _once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)

    def ready(self) -> list[Path]:
        """The whole checkpoints that are new or changed. Each must then be `taken` or `failed`."""
        now, stamps = time.monotonic(), _stamps(self._folder)
        self._since = {
            path: before if (before := self._since.get(path)) and before[0] == stamp else (stamp, now)
            for path, stamp in stamps.items()
        }
        self._stamps, self.failures = stamps, {p: e for p, e in self.failures.items() if p in stamps}
        for path, error in self.failures.items():
            if now - self._since[path][1] > _PATIENCE:
                self._once(f"Waiting for {path.name} to be usable. {error}")
        try:
            listed = checkpoints_in(self._folder)
        except (InputError, OSError) as error:
            self.busy = False
            self._once(
                f"Waiting for checkpoints. {error}"
                if stamps
                else f"Waiting for checkpoints in {self._folder}"
            )
            return []
        # A checkpoint that failed may have lacked only its normaliser, so any change earns it another try.
        due = [
            p
            for p in listed
            if p in stamps and self._taken.get(p) != stamps[p] and self._retry.get(p) != stamps
        ]
        settled = [path for path in due if now - self._since[path][1] >= _SETTLED]
        self.busy = len(settled) < len(due)
        return sorted(settled, key=lambda path: stamps[path][1])

    def taken(self, path: Path) -> None:
        self._taken[path] = self._stamps[path]
        self.failures.pop(path, None)

    def failed(self, path: Path, error: InputError) -> None:
        self._retry[path], self.failures[path] = self._stamps, error

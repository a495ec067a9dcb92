"""Writing an output folder: whole, one process at a time, and never over another program's files."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from torch_ope.files import check_free, locked, writing
from torch_ope.report import page, plots, results_file, tensorboard
from torch_ope.results import Results

_NOT_OURS = "it exists already, and torch_ope did not write it"
_PLOTS = ("estimates.png", "estimates.pdf")


def check_own(folder: Path, names: Iterable[str], events: Iterable[str], overwrite: bool) -> None:
    """Refuse to replace any of `names`, unless torch_ope wrote the JSON file that is the first of them.

    Where that file is gone, event files that match `events` show that the others are torch_ope's.
    """
    first, *others = (folder / name for name in names)
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if json.loads(first.read_bytes())["versions"]["torch_ope"]:
            return
    known = any(file for pattern in events for file in folder.glob(pattern))
    for path in [first] if known else [first, *others]:
        check_free(path, overwrite, _NOT_OURS)


def check_results_folder(folder: Path, overwrite: bool) -> None:
    check_own(folder, (results_file.FILE_NAME, *_PLOTS), tensorboard.EVENT_FILES, overwrite)
    # Results of 0.3.0 came with no page, so the page has to show by itself whose it is.
    with writing(path := folder / page.FILE_NAME):
        if path.is_file() and page.GENERATOR.encode() not in path.read_bytes():
            check_free(path, overwrite, _NOT_OURS)


@contextmanager
def replacing(folder: Path, earlier: Iterable[str] = ()) -> Iterator[Path]:
    """A folder to write in. If all goes well its files move to `folder`, and those that match `earlier` go.

    What a killed process had written is removed first, since TensorBoard would read it.
    """
    partial = folder / ".partial-report"
    with locked(folder):
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir()
            yield partial
            stale = {file for pattern in earlier for file in folder.glob(pattern)} - set(partial.rglob("*"))
            # The JSON file goes first, since it shows whose the others are.
            for file in sorted(filter(Path.is_file, partial.rglob("*")), key=lambda f: f.suffix != ".json"):
                destination = folder / file.relative_to(partial)
                destination.parent.mkdir(parents=True, exist_ok=True)
                stale.discard(file.replace(destination))
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        for file in stale:
            file.unlink()
            for parent in file.relative_to(folder).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()


def _write_files(results: Results, folder: Path) -> None:
    """Write all the outputs but TensorBoard's events."""
    (folder / results_file.FILE_NAME).write_text(results_file.to_json(results), encoding="utf-8")
    results_file.write_fits(results, folder)
    (folder / page.FILE_NAME).write_text(page.to_html(results), encoding="utf-8")
    figure = plots.estimates(results)
    for name in _PLOTS:
        plots.save(figure, folder / name)


def save_results(results: Results, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
    """Write `results.json`, its fits, `report.html`, the plot and TensorBoard events over earlier ones.

    Another program's files of the same names are replaced only with `overwrite`.
    """
    folder = Path(folder).expanduser()
    check_results_folder(folder, overwrite)
    with replacing(folder, (*tensorboard.EVENT_FILES, results_file.FITS_NAME)) as partial:
        _write_files(results, partial)
        tensorboard.write_events(results, partial)


def update_results(results: Results, folder: Path) -> None:
    """As `save_results`, for one run that grows. Points that are still right stay, for a live TensorBoard."""
    with replacing(folder) as partial:
        _write_files(results, partial)
        tensorboard.extend_curve(results, folder, partial)

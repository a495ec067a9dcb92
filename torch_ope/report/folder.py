"""Writing an output folder."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from torch_ope.files import scratch
from torch_ope.report import plots, results_file, tensorboard
from torch_ope.results import Results


@contextmanager
def replacing(folder: Path, earlier: Iterable[Path] = ()) -> Iterator[Path]:
    """A folder to write in. If all goes well its files move to `folder`, in place of the `earlier` ones."""
    stale = set(earlier)
    with scratch(folder) as partial:
        yield partial
        for file in [path for path in partial.rglob("*") if path.is_file()]:
            destination = folder / file.relative_to(partial)
            destination.parent.mkdir(parents=True, exist_ok=True)
            stale.discard(file.replace(destination))
        for file in stale:
            file.unlink()
            for parent in file.relative_to(folder).parents[:-1]:
                with suppress(OSError):
                    (folder / parent).rmdir()


def write_results(results: Results, folder: Path) -> None:
    """All but the events."""
    (folder / results_file.FILE_NAME).write_text(results_file.to_json(results), encoding="utf-8")
    figure = plots.estimates(results)
    for suffix in ("png", "pdf"):
        plots.save(figure, folder / f"estimates.{suffix}")


def save_results(results: Results, folder: str | PathLike[str]) -> None:
    """Write `results.json`, the plot and TensorBoard events, in place of those of an earlier evaluation."""
    folder = Path(folder).expanduser()
    with replacing(folder, tensorboard.event_files(folder)) as partial:
        write_results(results, partial)
        tensorboard.write_events(results, partial)

"""Writing an evaluation's output folder."""

from contextlib import suppress
from os import PathLike
from pathlib import Path

from torch_ope.evaluation.results import Results
from torch_ope.files import scratch
from torch_ope.report import results_file, tensorboard


def save_results(results: Results, folder: str | PathLike[str]) -> None:
    """Write `results.json` and TensorBoard events, in place of those of an earlier evaluation.

    All are written aside first, so a failure leaves the earlier ones as they were.
    """
    folder = Path(folder).expanduser()
    with scratch(folder) as partial:
        (partial / results_file.FILE_NAME).write_text(results_file.to_json(results), encoding="utf-8")
        tensorboard.write_events(results, partial)
        stale = set(tensorboard.event_files(folder))
        for file in [*tensorboard.event_files(partial), partial / results_file.FILE_NAME]:
            destination = folder / file.relative_to(partial)
            destination.parent.mkdir(parents=True, exist_ok=True)
            stale.discard(file.replace(destination))
        for file in stale:
            file.unlink()
            with suppress(OSError):
                file.parent.rmdir()

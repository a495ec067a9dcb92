"""Scoring each checkpoint of a run as it appears."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch_ope.engine.cache import Cache
from torch_ope.errors import InputError, reading
from torch_ope.jobs.arguments import WatchArguments
from torch_ope.jobs.series import Series
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.options.signatures import takes
from torch_ope.policies.new_checkpoints import NewCheckpoints
from torch_ope.policies.target import Target
from torch_ope.report.folder import check_results_folder, update_results
from torch_ope.report.progress import progress_bars
from torch_ope.report.results_file import load_results
from torch_ope.results import Results
from torch_ope.store import digest
from torch_ope.uncertainty.assessment import Estimate

_POLL = 0.5


def _key(path: Path) -> str:
    with reading(path, "a checkpoint"), path.open("rb") as file:
        return digest((path.name, hashlib.file_digest(file, "sha256").hexdigest()))


class _Ledger:
    """The estimates so far, by their files' names and contents. One outlives its file."""

    def __init__(self, series: Series, folder: Path, watched: Path) -> None:
        self._series, self._folder = series, folder
        whole = series.context, series.setting_key, watched.resolve()
        self._cache = Cache(folder / "cache" / "watch", whole, series.inputs.device)
        self.estimates = {key: found for key in self._cache.store.keys() if (found := self._cache.get(key))}  # noqa: SIM118
        self.written: Results | None = None
        with suppress(InputError):
            self.written = load_results(folder)
        # If the results were removed, or another evaluation has replaced them, the watch starts afresh.
        shown = {(policy.name, policy.value) for policy in self.written or ()}
        if any((each.result.name, each.result.value) not in shown for each in self.estimates.values()):
            self._cache.store.drop(*self.estimates)
            self.estimates = {}

    def placed(self, targets: dict[str, Target]) -> dict[str, Target]:
        """`targets` in step order, with distinct names. One with no step is numbered as it comes."""
        steps = {each.result.name: each.result.step for each in self.estimates.values()}
        found = {}
        for key, target in targets.items():
            step = len(steps) if target.step is None else target.step
            name = target.name if steps.get(target.name, step) == step else f"{target.name} at {step}"
            steps[name], found[key] = step, replace(target, name=name, step=step)
        return dict(sorted(found.items(), key=lambda entry: entry[1].step or 0))

    def add(self, fresh: dict[str, Estimate]) -> Results:
        """Write all the results with the `fresh` ones. They are stored last, so an interrupt loses none."""
        names = {each.result.name for each in fresh.values()}
        replaced = [key for key, each in self.estimates.items() if each.result.name in names]
        kept = {key: each for key, each in self.estimates.items() if key not in replaced}
        self.estimates = dict(sorted((kept | fresh).items(), key=lambda entry: entry[1].result.step or 0))
        results = self._series.results(list(self.estimates.values()))
        update_results(results, self._folder)
        self._cache.store.drop(*replaced)
        for key, each in fresh.items():
            self._cache.put(key, each)
        return results


def _new(new_checkpoints: NewCheckpoints, series: Series, ledger: _Ledger) -> dict[str, Target]:
    found = {}
    for path in new_checkpoints.ready():
        try:
            if (key := _key(path)) not in ledger.estimates:
                [found[key]] = series.inputs.load(path)
            new_checkpoints.taken(path)
        except InputError as error:
            new_checkpoints.failed(path, error)
    return found


def _scored(
    targets: dict[str, Target],
    new_checkpoints: NewCheckpoints,
    series: Series,
    ledger: _Ledger,
    progress: bool,
) -> dict[str, Estimate]:
    """Once a run has an estimate, a checkpoint that fails, as a diverged one does, does not end the watch."""
    while targets:
        try:
            with progress_bars(progress) as stage:
                found = series.estimates(list(targets.values()), len(ledger.estimates), stage)
            return dict(zip(targets, found, strict=True))
        except InputError as error:
            rest = {key: target for key, target in targets.items() if target.source != error.args[0]}
            if len(rest) == len(targets) or not (rest or ledger.estimates):
                raise
            new_checkpoints.failed(Path(error.args[0]), error)
            targets = rest
    return {}


@takes(WatchArguments)
def watch(given: WatchArguments) -> Iterator[Results]:
    """Evaluate each checkpoint that appears in `folder`, update `out`, and yield all the results so far.

    Started again, it carries on from what `out` holds.
    """
    out, idle, say, progress = given.out, given.idle, given.say, given.progress
    if out is None:
        raise InputError("--watch", "it has nowhere to keep its estimates", "Give --out")
    watched = Path(given.folder).expanduser()
    new_checkpoints, series = (
        NewCheckpoints(watched, say),
        Series(given.data, given.features, given.only(EvaluateOptions), out),
    )
    place = Path(out).expanduser()
    check_results_folder(place, given.overwrite)
    ledger, last = _Ledger(series, place, watched), time.monotonic()
    if ledger.estimates and ledger.written:
        yield ledger.written
    while True:
        if fresh := _scored(
            ledger.placed(_new(new_checkpoints, series, ledger)), new_checkpoints, series, ledger, progress
        ):
            yield ledger.add(fresh)
        if fresh or new_checkpoints.busy:
            last = time.monotonic()
        elif idle is not None and time.monotonic() - last >= idle:
            break
        time.sleep(_POLL)
    for error in new_checkpoints.failures.values():
        raise error
    if not ledger.estimates:
        raise InputError(
            watched, f"no checkpoint appeared in {idle:g} s", "Name the folder that they are saved in"
        )

"""The main job from end to end: collect a log with the shipped run, then evaluate its checkpoints."""

from pathlib import Path
from typing import Any

from torch_ope.demo import ENV, RUN
from torch_ope.jobs.offline import collect, evaluate
from torch_ope.results import Results

_STEPS = 80_000
_ROLLOUTS = 200


def run_demo(out: str, overwrite: bool, **options: Any) -> Results:
    """Leave `demo_log.npz`, `results.json` and TensorBoard events in `out`."""
    log = Path(out) / "demo_log.npz"
    collect(ENV, RUN, _STEPS, stochastic=True, out=log, overwrite=True, progress=True, **options)
    return evaluate(
        log,
        RUN,
        stochastic=True,
        effort="fast",
        rollouts=_ROLLOUTS,
        out=out,
        overwrite=overwrite,
        progress=True,
        **options,
    )

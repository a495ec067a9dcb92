"""Each job's whole time, through the command line and the Python API, mostly on the demo run."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import catch
import clinic
from metrics import show
from timing import Job, best_seconds, seconds
from workloads import WORKLOADS

import torch_ope
from torch_ope.demo import ENV, RUN


def command(*words: object) -> None:
    subprocess.run(
        [Path(sys.executable).with_name("torch-ope"), *map(str, words)], check=True, capture_output=True
    )


def jobs(rows: int, folder: Path) -> Iterator[tuple[str, Job]]:
    """Each must run before the next is asked for. They have their own folders, so that none finds a cache."""
    log, checkpoints, learned = folder / "log.npz", sorted(RUN.glob("*.zip")), folder / "learned"
    torch_ope.collect(ENV, RUN, rows, stochastic=True, num_envs=16, out=log)
    job = partial(torch_ope.evaluate, log, stochastic=True)
    words = "evaluate", "--stochastic", "--data", log, "--policies", RUN, "--out", folder
    yield "the command line", partial(command, *words)
    yield "Python", partial(job, RUN, out=folder / "api")
    yield "fast", partial(job, RUN, effort="fast", out=folder / "fast")
    yield "train", partial(torch_ope.train, log, RUN, stochastic=True)
    reusing = partial(job, features=learned, out=folder / "reused")
    reusing(checkpoints[:-1])
    yield "one more checkpoint", partial(reusing, checkpoints)
    monitor = torch_ope.Monitor(log, folder / "monitor", features=learned, stochastic=True)
    monitor.evaluate(checkpoints[0], 0)
    yield "a monitor's next", partial(monitor.evaluate, checkpoints[1], 1)
    yield "feature_rows", lambda: torch_ope.feature_rows(log, RUN, learned, stochastic=True).next_phi
    yield "compare", partial(torch_ope.compare, log, RUN, stochastic=True, out=folder / "compared")
    yield "100 checkpoints", partial(job, WORKLOADS["discrete"].run(folder, 100))

    chasers = [{"policy": catch.Chaser(sight), "epsilon": 0.3} for sight in range(4, 12)]
    yield "images", partial(torch_ope.evaluate, torch_ope.collect(catch.ENV, chasers, rows), chasers)
    table = clinic.stays(clinic.doctors, rows, 0).head(rows)
    rules = [{"policy": rule, "inputs": "frame"} for rule in (clinic.protocol, clinic.cautious)]
    yield "a table", partial(torch_ope.evaluate, table, rules, columns=clinic.COLUMNS, time_limit=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    arguments = parser.parse_args()

    show("--help", best_seconds([partial(command, "--help")]))
    for rows in arguments.rows:
        show(f"{rows:,} rows", ["seconds"])
        with tempfile.TemporaryDirectory() as folder:
            for name, job in jobs(rows, Path(folder)):
                show(name, [seconds(job)])


if __name__ == "__main__":
    main()

"""The whole job's time, through the command line and the Python API, on the demo run's eight checkpoints."""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch_ope
from torch_ope.demo import ENV, RUN


def seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    arguments = parser.parse_args()

    torch_ope.load_policies(RUN)
    print(f"{'rows':>9}{'collect s':>11}{'CLI s':>8}{'API s':>8}{'fast s':>8}")
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder) / "log.npz", Path(folder) / "out"
        command = [Path(sys.executable).with_name("torch-ope"), "evaluate", "--stochastic"]
        command += ["--data", log, "--policies", RUN, "--out", out]
        for rows in arguments.rows:
            collect = seconds(partial(torch_ope.collect, ENV, RUN, rows, stochastic=True, out=log))
            job = partial(torch_ope.evaluate, log, RUN, stochastic=True, out=out)
            api, fast = seconds(job), seconds(partial(job, effort="fast"))
            cli = seconds(partial(subprocess.run, list(map(str, command)), check=True, capture_output=True))
            print(f"{rows:>9}{collect:>11.1f}{cli:>8.1f}{api:>8.1f}{fast:>8.1f}", flush=True)


if __name__ == "__main__":
    main()

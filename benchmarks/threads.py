"""A job's seconds with the default threads, against fixed counts, on a quiet machine and a busy one."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from metrics import show

import torch_ope
from torch_ope.demo import ENV, RUN

_JOB = """
import sys, time, torch_ope.jobs.offline as jobs
began = time.perf_counter()
jobs.evaluate(sys.argv[1], sys.argv[2], stochastic=True, effort=sys.argv[3], device="cpu")
print(time.perf_counter() - began)
"""


def job_seconds(log: Path, effort: str, threads: int | None) -> float:
    settings = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    settings |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    command = [sys.executable, "-c", _JOB, str(log), str(RUN), effort]
    return float(subprocess.run(command, env=settings, check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    cores = os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--effort", default="fast")
    parser.add_argument("--busy", type=int, nargs="+", default=[0, cores // 2], help="numbers of processes")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.npz")
        torch_ope.collect(ENV, RUN, arguments.rows, stochastic=True, num_envs=16, out=log)
        show("busy processes", ["default", "1 thread", f"{cores} threads", "over best"])
        for busy in arguments.busy:
            with ExitStack() as running:
                for _ in range(busy):
                    process = running.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
                    running.callback(process.kill)
                found = [job_seconds(log, arguments.effort, threads) for threads in (None, 1, cores)]
            show(str(busy), [*found, found[0] / min(found[1:])])


if __name__ == "__main__":
    main()

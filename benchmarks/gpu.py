"""Ten policies on a GPU: the whole job's seconds, and the largest gap from the CPU on the same features."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from floor import cases, gemm_rates
from metrics import show
from timing import best_seconds
from workloads import WORKLOADS

import torch_ope
from torch_ope.modules import choose_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    rate = max(gemm_rates(device))
    with tempfile.TemporaryDirectory() as name:
        for load in WORKLOADS.values():
            log, run = load.log(Path(name), arguments.rows), load.run(Path(name))
            show(load.env, ["seconds", "x floor", "gap / spread"])
            job = partial(torch_ope.evaluate, log, run, device=str(device))
            for kind, (features, work) in cases(load, Path(name), device).items():
                [seconds] = best_seconds([partial(job, features=features, stochastic=True)])
                # The devices draw different random numbers, so these fits draw none.
                here, there = (
                    np.array([p.value for p in job(features=features, imagine=False, device=where)], float)
                    for where in (str(device), "cpu")
                )
                gap = np.nanmax(np.abs(here - there)) / (np.nanmax(there) - np.nanmin(there))
                show(kind, [seconds, seconds * rate / (work * arguments.rows), f"{gap:.1e}"])
            show("with training", best_seconds([partial(job, stochastic=True)]))


if __name__ == "__main__":
    main()

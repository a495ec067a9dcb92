"""A whole frozen-feature evaluation of ten policies, beside its floor and beside d3rlpy's FQE.

The floor is the job's necessary matrix products at the rate of torch's fastest large float32 product.
"""

import argparse
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from metrics import show
from peers.d3rlpy_fqe import d3rlpy_fqe
from timing import best_seconds
from torch import nn
from workloads import POLICIES, WORKLOADS, Workload

import torch_ope
from torch_ope.linear.kernels import product
from torch_ope.modules import choose_device
from torch_ope.tuning import EFFORTS

_FQE_STEPS, _TIMED_STEPS = 100_000, 5000


def gemm_rates(device: torch.device) -> list[float]:
    """Multiply-adds a second, of `torch.mm` and of the kernel that the package uses."""
    size = 2048 if device.type == "cpu" else 8192
    a, b = torch.randn(2, size, size, device=device)
    return [size**3 / seconds for seconds in best_seconds([lambda: a @ b, lambda: product(a, b.T)])]


def weights_in(*widths: int) -> int:
    return sum(a * b for a, b in pairwise(widths))


def cases(load: Workload, folder: Path, device: torch.device) -> dict[str, tuple[Any, float]]:
    """Each kind of frozen features, and the multiply-adds that a row needs with it.

    A policy needs its forward pass, and a weighted Σφφᵀ and Σφφ′ᵀ for its estimate. Its bound needs the
    unweighted two, of which policies with the same features share the first. Σφφᵀ counts half, blocks of
    zeros count nothing, and a state is encoded once.
    """
    inputs, actions, discrete = load.inputs, load.actions, load.discrete
    policy = weights_in(inputs, 64, 64, actions)

    def moments(filled: int, dim: int, sharing: int) -> float:
        return POLICIES * (filled**2 / 2 * (1 + 1 / sharing) + 2 * filled * dim)

    torch.manual_seed(0)
    own = nn.Sequential(nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU()).to(device)
    lifted = actions * 65 if discrete else 65 + actions * (2 + min(64, 128 // actions))
    filled = 65 if discrete else lifted
    learned = torch_ope.train(
        load.log(folder, 100_000), load.run(folder), stochastic=True, imagine=False, device=str(device)
    )
    widths = EFFORTS["default"].widths
    dim, runs = widths[-1] + (actions if discrete else 1), actions if discrete else 1 + 2 * POLICIES
    # Learned features give their bound from the held-out tenth alone.
    of_learned = runs * weights_in(inputs + actions, *widths) + POLICIES * 1.6 * dim**2 + dim**2 / 2
    return {
        "one network": (
            own,
            POLICIES * policy + weights_in(inputs, 256, 64) + moments(filled, lifted, POLICIES),
        ),
        "agent": ("agent", POLICIES * (policy + weights_in(inputs, 64, 64)) + moments(filled, lifted, 1)),
        "saved learned": (learned, POLICIES * policy + of_learned),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--d3rlpy", type=Path, help="a Python interpreter that has d3rlpy")
    parser.add_argument("--cache", type=Path, help="a folder that keeps the logs and checkpoints")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    rate, own_rate = gemm_rates(device)
    print(f"{device}: torch.mm {rate / 5e8:.0f} GFLOP/s, and the package's kernel {own_rate / 5e8:.0f}")

    with tempfile.TemporaryDirectory() as name:
        folder = arguments.cache or Path(name)
        for load in map(WORKLOADS.__getitem__, arguments.workloads):
            log, run, fqe = load.log(folder, arguments.rows), load.run(folder), float("nan")
            if arguments.d3rlpy:
                target, python = torch_ope.load_policies(run)[-1], arguments.d3rlpy.absolute()
                _, timed = d3rlpy_fqe(torch_ope.load_log(log), target, 0.99, python, _TIMED_STEPS)
                fqe = timed * POLICIES * _FQE_STEPS / _TIMED_STEPS
            show(load.env, ["seconds", "floor", "x floor", "d3rlpy s", "x faster"])
            for kind, (features, work) in cases(load, folder, device).items():
                job = partial(torch_ope.evaluate, log, run, stochastic=True, device=str(device))
                # The rate is taken again before and after each job, since a shared host's drifts.
                before = max(gemm_rates(device))
                [seconds] = best_seconds([partial(job, features=features)], 25)
                floor = work * arguments.rows / max(before, *gemm_rates(device))
                show(kind, [seconds, floor, seconds / floor, fqe, fqe / seconds])


if __name__ == "__main__":
    main()

"""The moment pass's rate beside a bare GEMM's, for the same products φᵀ[φ, φ′₁ … φ′_K] in the same run."""

import argparse
import time
from collections.abc import Callable

import torch

from torch_ope import Moments
from torch_ope.modules import choose_device


def best_seconds(jobs: list[Callable[[], object]], device: torch.device, repeats: int) -> list[float]:
    """Each job's best time. They take turns, so that a drift in the machine's speed touches all alike."""

    def seconds(job: Callable[[], object]) -> float:
        began = time.perf_counter()
        job()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - began

    rounds = [[seconds(job) for job in jobs] for _ in range(repeats + 1)]
    return [min(times) for times in zip(*rounds[1:], strict=True)]


def rates(rows: int, dim: int, policies: int, device: torch.device, repeats: int) -> list[float]:
    """GFLOP/s of the bare GEMM and of the moment pass."""
    phi, next_phi = torch.randn(rows, dim, device=device), torch.randn(policies, rows, dim, device=device)
    reward, right = torch.randn(rows, device=device), torch.cat([phi, *next_phi], 1)
    times = best_seconds([lambda: phi.T @ right, lambda: Moments.of(phi, next_phi, reward)], device, repeats)
    return [2 * rows * dim * right.shape[1] / seconds / 1e9 for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=65_536)
    parser.add_argument("--dims", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--policies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)

    print(f"{device}, float32, {arguments.rows} rows, {torch.get_num_threads()} threads")
    print(f"{'d':>6}{'K':>4}{'GEMM GFLOP/s':>15}{'moments GFLOP/s':>18}{'ratio':>8}")
    for dim in arguments.dims:
        for policies in arguments.policies:
            bare, ours = rates(arguments.rows, dim, policies, device, arguments.repeats)
            print(f"{dim:>6}{policies:>4}{bare:>15.0f}{ours:>18.0f}{ours / bare:>8.2f}", flush=True)


if __name__ == "__main__":
    main()

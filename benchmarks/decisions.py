"""Bias and coverage on tables of decisions: ICU-Sepsis, whose values are exact, and the simulated clinic.

ICU-Sepsis (Choudhary et al., 2024) needs `pip install --no-deps icu-sepsis`.
"""

import argparse
import time
from collections.abc import Callable
from importlib.metadata import distribution
from typing import Any, NamedTuple

import clinic
import numpy as np
import torch

import torch_ope

GAMMA = 0.999


class Task(NamedTuple):
    """`log` makes a log from a seed, and `options` are those that it is evaluated with."""

    log: Callable[[int], Any]
    policies: list[dict[str, Any]]
    truths: list[float]
    options: dict[str, Any]


def sepsis(episodes: int = 10_000) -> Task:
    """The clinicians' episodes, and six policies from nearly the best to a poor one."""
    with np.load(str(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))) as saved:
        moves, starts, clinicians = saved["tx_mat"], saved["d_0"], saved["expert_policy"]
    # The last three states are death, survival and the end. Survival pays 1.
    states = len(starts) - 3
    rewards, within, clinicians = (
        moves[:states, :, -2],
        moves[:states, :, :states].copy(),
        clinicians[:states],
    )

    def values(policy: Any) -> Any:
        step = np.einsum("sa,sat->st", policy, within)
        return np.linalg.solve(np.eye(states) - GAMMA * step, (policy * rewards).sum(1))

    def extreme(sign: int) -> Any:
        """By policy iteration. Among equal actions it takes the clinicians' most usual."""
        policy = clinicians
        for _ in range(6):
            scores = sign * (rewards + GAMMA * within @ values(policy)) + 1e-9 * clinicians
            policy = np.eye(policy.shape[1])[scores.argmax(1)]
        return policy

    def drawn(chances: Any, rng: np.random.Generator) -> Any:
        return (rng.random((len(chances), 1)) > chances.cumsum(1)[:, :-1]).sum(1)

    def log(seed: int) -> dict[str, Any]:
        rng, rows = np.random.default_rng(seed), []
        patients, here = np.arange(episodes), rng.choice(len(starts), episodes, p=starts)
        while len(here):
            actions = drawn(clinicians[here], rng)
            there = drawn(moves[here, actions], rng)
            rows.append(np.stack([patients, here, actions, there]))
            patients, here = patients[there < states], there[there < states]
        whole = np.concatenate(rows, 1)
        _, here, actions, there = whole[:, whole[0].argsort(kind="stable")]
        ended = there >= states
        steps = {"observations": here, "actions": actions, "next_observations": np.where(ended, here, there)}
        return steps | {"rewards": 1.0 * (there == states + 1), "terminals": ended, "timeouts": ended & False}

    def entry(name: str, policy: Any) -> dict[str, Any]:
        table = torch.tensor(policy, dtype=torch.float32)
        return {
            "policy": lambda s: torch.distributions.Categorical(table[s]),
            "name": name,
            "stochastic": True,
        }

    ends = {"best": extreme(1), "worst": extreme(-1)}
    mixes = [("best", 0.9), ("best", 0.5), ("best", 0.1), ("worst", 0.1), ("worst", 0.5), ("worst", 0.9)]
    tables = {f"{share} {end}": share * ends[end] + (1 - share) * clinicians for end, share in mixes}
    truths = [float(starts[:states] @ values(policy)) for policy in tables.values()]
    return Task(log, [entry(*pair) for pair in tables.items()], truths, {"gamma": GAMMA})


def ward(patients: int = 2500) -> Task:
    rules = clinic.protocol, clinic.cautious
    truths = [clinic.stays(rule, 200_000, 10**6, 100).cured.sum() / 200_000 for rule in rules]
    policies = [{"policy": rule, "inputs": "frame"} for rule in rules]
    options = {"columns": clinic.COLUMNS, "time_limit": 0, "horizon": 100}
    return Task(lambda seed: clinic.stays(clinic.doctors, patients, seed), policies, truths, options)


def measure(task: Task, logs: int, **options: Any) -> None:
    """Print each policy's bias and coverage, and each estimator's error where it appears."""
    found, seconds = [], 0.0
    for seed in range(logs):
        log, began = task.log(seed), time.process_time()
        found.append(torch_ope.evaluate(log, task.policies, seed=seed, **task.options | options))
        seconds += time.process_time() - began
    spread = np.ptp(task.truths)
    print(f"{logs} logs, {seconds / logs:.1f} CPU seconds each, features {found[0].settings['features']}")
    for k, truth in enumerate(task.truths):
        results = [each[k] for each in found]
        print(f"{results[0].name}: true {truth:.4f}, {sum(r.trust == 'ok' for r in results)} ok")
        estimates: dict[str, list[Any]] = {"headline": [r for r in results if r.interval]}
        for result in results:
            for name, check in result.cross_checks.items():
                estimates.setdefault(name, []).append(check)
        for name, each in estimates.items():
            errors, ends = np.array([e.value - truth for e in each]), np.array([e.interval for e in each])
            noise = errors.std() / len(each) ** 0.5
            print(
                f"  {name}: {len(each)} values, bias {errors.mean():+.4f} ± {noise:.4f},"
                f" error over the spread {abs(errors).mean() / spread:.3f},"
                f" {((ends[:, 0] <= truth) & (truth <= ends[:, 1])).sum()} covered,"
                f" half-width {np.diff(ends).mean() / 2:.4f}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["sepsis", "clinic"])
    parser.add_argument("--logs", type=int, default=20)
    parser.add_argument("--effort", default="default")
    given = parser.parse_args()
    measure({"sepsis": sepsis, "clinic": ward}[given.task](), given.logs, effort=given.effort)

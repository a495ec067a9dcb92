"""Timed runs of torch_ope on one task's log. They are cached until the package's code changes."""

import ast
import hashlib
import time
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from tasks import BaseTask, Places, remembered

import torch_ope
from torch_ope.linear.horizon import Horizon
from torch_ope.tuning import EFFORTS, Tuning

# A variant that changes none of these shares the default's networks.
_TRAINING = (
    *("widths", "rounds", "rounds_beside_model", "rate", "training_gamma", "whiten", "reach", "least_weight"),
    *("members", "model_widths", "model_rounds", "model_rate", "settled_error", "model_decay", "noisy_error"),
    *("prioritised", "reward_rounds", "width_beside_model"),
)


@cache
def _code() -> str:
    files = sorted(Path(torch_ope.__file__).parent.rglob("*.py"))
    return "".join(ast.dump(ast.parse(file.read_bytes())) for file in files)


def keyed(task: BaseTask, places: Places, settings: object, suffix: str) -> Path:
    """A cache path for work that depends on the package's code."""
    digest = hashlib.sha256(f"{_code()} {settings} {torch.get_num_threads()}".encode()).hexdigest()
    return task.cached(places, f"trial-{digest[:12]}{suffix}")


def network(
    task: BaseTask, places: Places, seed: int, effort: str | Tuning, device: str | None
) -> tuple[Path, float]:
    """Saved networks and the seconds that they took. Training is the same for any horizon from 100 steps."""
    tuning = EFFORTS[effort] if isinstance(effort, str) else effort
    path = keyed(task, places, (seed, [getattr(tuning, name) for name in _TRAINING], device), ".safetensors")

    def run() -> float:
        policies, log = task.policies(places), task.log(places, seed)
        torch_ope.load_policies(policies)  # Imports stay out of the time.
        began = time.perf_counter()
        torch_ope.save_features(torch_ope.train(log, policies, seed=seed, effort=effort, device=device), path)
        return time.perf_counter() - began

    return path, remembered(path.with_suffix(".json"), run)


def trial(
    task: BaseTask,
    places: Places,
    seed: int,
    span: Horizon,
    features: str = "learned",
    effort: str | Tuning = "default",
    device: str | None = None,
    **more: Any,
) -> dict[str, Any]:
    """Each policy's value, interval and trust; each pair's lead; the pick; and the seconds in all."""
    options: dict[str, Any] = {"gamma": span.gamma, "horizon": span.steps, "seed": seed}
    options |= {"effort": effort, "device": device} | more

    def run() -> dict[str, Any]:
        policies, log = task.policies(places), task.log(places, seed)
        chosen, seconds = (
            network(task, places, seed, effort, device) if features == "learned" else (features, 0)
        )
        began = time.perf_counter()
        results = torch_ope.evaluate(log, policies, features=chosen, **options)
        found: dict[str, Any] = {
            field: [getattr(policy, field) for policy in results]
            for field in ("value", "interval", "trust", "reasons")
        }
        found["leads"] = [
            [i, j, *torch_ope.difference(results, results[i].name, results[j].name).interval]
            for i, j in combinations((i for i, policy in enumerate(results) if policy.value is not None), 2)
        ]
        found["pick"] = results.policies.index(results.pick) if results.pick else None
        return found | {"seconds": seconds + time.perf_counter() - began}

    return remembered(keyed(task, places, (features, options), ".json"), run)

"""One timed `evaluate` on one task's log. Trials are cached until the package's code changes."""

import ast
import hashlib
import time
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tasks import BaseTask, Places, remembered

import torch_ope
from torch_ope.linear.horizon import Horizon


@cache
def _code() -> str:
    files = sorted(Path(torch_ope.__file__).parent.rglob("*.py"))
    return "".join(ast.dump(ast.parse(file.read_bytes())) for file in files)


def keyed(task: BaseTask, places: Places, settings: object, suffix: str) -> Path:
    """A cache path for work that depends on the package's code."""
    digest = hashlib.sha256(f"{_code()} {settings} {torch.get_num_threads()}".encode()).hexdigest()
    return task.cached(places, f"trial-{digest[:12]}{suffix}")


def trial(task: BaseTask, places: Places, seed: int, span: Horizon, **options: Any) -> dict[str, Any]:
    """Each policy's value, interval and trust, and the seconds from the files to the results."""

    def run() -> dict[str, Any]:
        policies, log = task.policies(places), task.log(places, seed)
        torch_ope.load_policies(policies)  # Imports stay out of the time.
        began = time.perf_counter()
        results = torch_ope.evaluate(
            log, policies, gamma=span.gamma, horizon=span.steps, seed=seed, **options
        )
        found = {
            field: [getattr(policy, field) for policy in results] for field in ("value", "interval", "trust")
        }
        return found | {"seconds": time.perf_counter() - began}

    return remembered(keyed(task, places, (seed, span, sorted(options.items())), ".json"), run)

"""What every benchmark task has: policies, logs and true values, built once and cached."""

import argparse
import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torch_ope
from torch_ope.data.environment import Environment
from torch_ope.engine.simulation import true_value
from torch_ope.files import atomic
from torch_ope.linear.horizon import Horizon

TRANSITIONS = 100_000
DISCOUNTED = Horizon(None, 0.99)

Policies = list[dict[str, Any]]


class Places(NamedTuple):
    zoo: Path
    cache: Path
    dope: Path = Path()


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """What `compute` returns, kept as JSON at `path`."""
    if not path.exists():
        text = json.dumps(compute())
        with atomic(path) as partial:
            partial.write_text(text)
    return json.loads(path.read_text())


class BaseTask:
    name: str
    env: str
    rollouts: int
    transitions = TRANSITIONS
    discounted = DISCOUNTED

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.env)

    @property
    def bounds(self) -> dict[int, list[float | None]] | None:
        """The task's own rule for ending, as `terminates` takes it, where bounds can state it."""
        rules: dict[str, dict[int, list[float | None]]] = {
            "Hopper": {0: [0.7, None], 1: [-0.2, 0.2]},
            "Walker2d": {0: [0.8, 2.0], 1: [-1.0, 1.0]},
        }
        return rules.get(self.env.partition("-")[0])

    def policies(self, places: Places) -> Policies:
        raise NotImplementedError

    def behaviour(self, places: Places) -> Policies:
        """The policies that make the log, an equal share each."""
        raise NotImplementedError

    def cached(self, places: Places, name: str) -> Path:
        """A path that changes with the task's definition and with its agents."""
        digest = hashlib.sha256(repr(self).encode())
        for path in dict.fromkeys(policy["path"] for policy in self.policies(places) if "path" in policy):
            digest.update(path.read_bytes())
        return places.cache / f"{self.name}-{digest.hexdigest()[:8]}-{name}"

    def log(self, places: Places, seed: int) -> Path:
        path = self.cached(places, f"log-{seed}.npz")
        if not path.exists():
            torch_ope.collect(
                self.env, self.behaviour(places), self.transitions, seed=seed, out=path, progress=True
            )
        return path

    def truths(self, places: Places, span: Horizon) -> list[float]:
        return [truth["value"] for truth in self.rolled_out(places, span)]

    def rolled_out(self, places: Places, span: Horizon) -> list[dict[str, Any]]:
        """Each policy's `Truth`, as a mapping."""

        def roll_out() -> list[dict[str, Any]]:
            return [
                asdict(true_value(self.environment, target, span, self.rollouts, 0, torch.device("cpu")))
                for target in torch_ope.load_policies(self.policies(places))
            ]

        path = self.cached(places, f"truth-{span.gamma}-{span.steps}.json")
        return remembered(path, roll_out)


def parser_for(description: str | None, tasks: list[BaseTask]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--zoo", type=Path, required=True, help="a clone of DLR-RM/rl-trained-agents")
    parser.add_argument("--dope", type=Path, default=Path("dope"), help="a folder of DOPE's policies")
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache" / "torch_ope")
    parser.add_argument("--tasks", nargs="+", choices=[task.name for task in tasks])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="one log and one training a seed")
    parser.add_argument("--threads", type=int, default=1)
    return parser


def begin(arguments: argparse.Namespace) -> Places:
    if not arguments.zoo.is_dir():
        raise SystemExit(f"error: {arguments.zoo}: no such folder. Give a clone of DLR-RM/rl-trained-agents.")
    torch.set_num_threads(arguments.threads)
    return Places(arguments.zoo, arguments.cache, arguments.dope)

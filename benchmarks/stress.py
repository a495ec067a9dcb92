"""The suite's policies, valued from logs that say too little: narrow, small and random ones."""

from typing import Any

from suite import SUITE, Task
from tasks import BaseTask, Places, Policies

from torch_ope.linear.horizon import Horizon


class _Relogged(BaseTask):
    def __init__(self, name: str, task: Task, algorithm: str = "") -> None:
        self.name, self.env, self._task, self._algorithm = name, task.env, task, algorithm

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._task}, {self._algorithm})"

    def policies(self, places: Places) -> Policies:
        return self._task.policies(places)

    def rolled_out(self, places: Places, span: Horizon) -> list[dict[str, Any]]:
        return self._task.rolled_out(places, span)


class Narrow(_Relogged):
    """The log of one agent at the lower noise level."""

    def behaviour(self, places: Places) -> Policies:
        return self._task.agents(places, self._algorithm, self._task.log_noise[:1])


class Small(_Relogged):
    transitions = 2000

    def behaviour(self, places: Places) -> Policies:
        return self._task.behaviour(places)


class Random(_Relogged):
    def behaviour(self, places: Places) -> Policies:
        return [{"path": self.policies(places)[0]["path"], "epsilon": 1.0}]


NARROW = tuple(Narrow(f"narrow-{task.name}", task, task.algorithms.split()[-1]) for task in SUITE)
SMALL = tuple(Small(f"small-{task.name}", task) for task in SUITE)
RANDOM = tuple(Random(f"random-{task.name}", task) for task in SUITE)

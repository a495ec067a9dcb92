"""Random linear MDPs, and the ways in which their logs are collected."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ope import LinearMdp, Transitions
from torch_ope.linear.theory.mdp import Steps

STATES, ACTIONS, DIM = 30, 3, 8


def simplex(*shape: int, concentration: float = 0.3) -> Tensor:
    return torch.distributions.Dirichlet(torch.full(shape, concentration, dtype=torch.float64)).sample()


def random_mdp(lowest_reward: float = 0.0, highest_reward: float = 1.0, ending: float = 0.0) -> LinearMdp:
    """The factors' rewards span the range, and their chances of termination average `ending`."""
    rewards = torch.linspace(lowest_reward, highest_reward, DIM, dtype=torch.float64)
    endings = 2 * ending * torch.rand(DIM, dtype=torch.float64)
    return LinearMdp(simplex(STATES, ACTIONS, DIM), rewards, endings, simplex(DIM, STATES), simplex(STATES))


class Learner:
    """On each path, ε-greedy in the mean rewards that the path has seen so far."""

    def __init__(self, paths: int) -> None:
        self._paths = torch.arange(paths)
        self._sums, self._counts = torch.zeros(2, paths, STATES, ACTIONS, dtype=torch.float64)

    def __call__(self, states: Tensor, last: Steps | None) -> Tensor:
        if last is not None:
            self._sums[self._paths, last.states, last.actions] += last.rewards
            self._counts[self._paths, last.states, last.actions] += 1
        means = self._sums[self._paths, states] / self._counts[self._paths, states].clamp(min=1)
        return 0.8 * torch.eye(ACTIONS, dtype=torch.float64)[means.argmax(1)] + 0.2 / ACTIONS


@dataclass(frozen=True)
class Scenario:
    name: str
    rewards: tuple[float, float] = (0.0, 1.0)
    ending: float = 0.0
    adaptive: bool = False
    time_limit: int | None = 20

    def draw(self, logs: int, rows: int) -> tuple[LinearMdp, Tensor, list[Steps]]:
        """An MDP, a target policy and independent logs, from torch's generator."""
        mdp = random_mdp(*self.rewards, self.ending)
        behaviour = Learner(logs) if self.adaptive else simplex(STATES, ACTIONS, concentration=3.0)
        paths = mdp.paths(behaviour, logs, rows, self.time_limit)
        return mdp, simplex(STATES, ACTIONS), [Steps(*columns) for columns in zip(*paths, strict=True)]

    def log(self, mdp: LinearMdp, steps: Steps) -> Transitions:
        """One long path shows a single start, so it comes with a sample of them."""
        starts = None if self.time_limit else mdp.start.multinomial(200, replacement=True).numpy()
        states, actions, rewards, following, terminated, truncated = (column.numpy() for column in steps)
        return Transitions(states, actions, rewards, following, terminated, truncated, starts)


SCENARIOS = (
    Scenario("episodes"),
    Scenario("terminations", ending=0.1),
    Scenario("negative rewards", rewards=(-3.0, 1.0), ending=0.05),
    Scenario("adaptive episodes", adaptive=True),
    Scenario("one adaptive path", adaptive=True, time_limit=None),
)

"""From a log and policies to the tensors that the ridge layer takes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ope.data.blocks import all_blocks, runs
from torch_ope.engine.fits import RawFeatures
from torch_ope.errors import InputError
from torch_ope.features.bases import Bases
from torch_ope.features.representation import FeaturesLike
from torch_ope.features.target_actions import TargetActions
from torch_ope.jobs.arguments import LogAndPolicies
from torch_ope.jobs.job import Inputs
from torch_ope.modules import seeded, usual_precision
from torch_ope.options.jobs import TrainOptions
from torch_ope.options.signatures import takes
from torch_ope.report.progress import progress_bars
from torch_ope.rows.chunks import Chunk
from torch_ope.rows.feature_rows import FeatureRows
from torch_ope.rows.neighbours import Neighbours


class FeatureBatch(NamedTuple):
    """phi [n, d], next_phi [K, n, d] and reward [n], in the order that `RidgeEmbedding` takes them."""

    phi: Tensor
    next_phi: Tensor
    reward: Tensor


class LogFeatures:
    """A log's rows as features, in the log's order, for the K policies that `names` lists.

    Each tensor is computed when it is first read, and kept until `refresh`.
    """

    def __init__(self, actions: TargetActions, features: RawFeatures) -> None:
        self.names = [target.name for target in actions.targets]
        self._actions, self._features = actions, features

    def _rows(self) -> FeatureRows:
        """New ones each time, since they keep what they compute, and a user's weights may have changed."""
        basis, spaces, device = self._features
        return FeatureRows(self._actions, basis, Neighbours(self._actions.log, spaces, device))

    def batches(self) -> Iterator[FeatureBatch]:
        """All the rows, some thousands at a time. Nothing is kept, so the log need not fit in memory."""
        rows = self._rows()
        chunks = runs(all_blocks(rows.log), len(rows.sample[0]))
        steps = rows.actions.steps(chunks)
        for _ in chunks:
            with usual_precision():
                places, found = next(steps)
                chunk = Chunk(rows.log, places, rows.basis, found)
                next_phi = torch.stack([chunk.plain(k).next_phi for k in range(len(self.names))])
                batch = FeatureBatch(chunk.phi, next_phi, chunk.reward)
            yield batch

    @cached_property
    def _whole(self) -> FeatureBatch:
        phi, next_phi, reward = zip(*self.batches(), strict=True)
        return FeatureBatch(torch.cat(phi), torch.cat(next_phi, 1), torch.cat(reward))

    @property
    def phi(self) -> Tensor:
        """φ(s, a), [N, d]."""
        return self._whole.phi

    @property
    def next_phi(self) -> Tensor:
        """Each policy's expected φ at the next state, [K, N, d]. It is 0 after a termination."""
        return self._whole.next_phi

    @property
    def reward(self) -> Tensor:
        """[N]."""
        return self._whole.reward

    @cached_property
    def nu0(self) -> Tensor:
        """Each policy's mean φ at the start states, [K, d]."""
        with usual_precision():
            return self._rows().nu0()

    def at(self, observations: Any, actions: Any) -> Tensor:
        """φ [n, d] at any raw observations and actions."""
        return self._features(observations, actions)

    def refresh(self) -> None:
        """Forget the tensors, so that they are computed again from the network's present weights."""
        for name in ("_whole", "nu0"):
            vars(self).pop(name, None)


@dataclass(frozen=True)
class RowsArguments(TrainOptions, LogAndPolicies):
    """Those of `feature_rows`.

    Args:
        features: As in `evaluate`. Gradients reach a network of your own.
    """

    features: FeaturesLike = "auto"


@takes(RowsArguments)
@usual_precision()
def feature_rows(given: RowsArguments) -> LogFeatures:
    """The log as `phi`, `next_phi`, `reward` and `nu0`, just as `evaluate` has them before any weighting."""
    settings = replace(given.only(TrainOptions), imagine=False)
    inputs = Inputs(given.data, settings, None)
    job = inputs.job(inputs.load(given.policies))
    [chosen] = job.resolve(given.features)
    with progress_bars(False) as stage, seeded(settings.seed, job.device), torch.no_grad():
        chosen = job.trained(chosen, stage, None)
        bases = Bases(chosen, job.targets, job.log, job.spaces, settings.seed, job.device)
        basis, served = next(bases.of(job.targets))
        if len(served) < len(job.targets):
            cause = f"'{chosen.name}' differs from one policy to the next, so they share no phi"
            raise InputError(
                "features", cause, "Give one policy at a time, or name one agent as in agent@PATH"
            )
        actions = TargetActions(
            job.log, job.spaces.action, served, settings.seed, settings.tuning, job.device
        )
    return LogFeatures(actions, RawFeatures(basis, job.spaces, job.device))

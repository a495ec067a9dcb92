"""The trials on one log and seed. Each finished piece of work is kept, so that a comparison resumes."""

import time
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_ope.comparison.results import Trial
from torch_ope.engine.cache import features_key, policy_key
from torch_ope.engine.pipeline import Pipeline, context
from torch_ope.features.bases import sees_actions
from torch_ope.features.representation import Representation, name_of
from torch_ope.jobs.job import Job, kept_networks
from torch_ope.modules import Frozen, seeded
from torch_ope.observations import Array, Observations, thinned, to_device, to_tensors
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.policies.target import Target
from torch_ope.progress import Stage
from torch_ope.report.curves import safe_name
from torch_ope.results import PolicyResult, Truth
from torch_ope.spaces import Joint
from torch_ope.store import Saved, Store, digest
from torch_ope.uncertainty.assessment import labels

_PROBE_ROWS, _SHOWN_ROWS, _SHOWN_COMPONENTS = 2048, 500, 32


def _weights(network: object) -> list[Tensor]:
    state = network.state_dict() if isinstance(network, nn.Module) else {}
    return [tensor for tensor in state.values() if isinstance(tensor, Tensor)]


def shown_rows(job: Job) -> Array:
    """The rows of the log that TensorBoard's projector shows."""
    return thinned(
        job.log.held_out_rows if len(job.log.held_out_rows) else job.log.training_rows, _SHOWN_ROWS
    )


class TrialRunner:
    """Evaluates one job's policies with one representation after another.

    All get the same estimator and the same transition model. In the keys of saved work, users' own networks
    are known by their weights and their outputs on a sample of the log.
    """

    def __init__(self, job: Job, options: EvaluateOptions, folder: Path | None) -> None:
        self.options, self._folder = replace(options, rollouts=0, ridge=None), folder
        self.job, self._rollouts = replace(job, settings=self.options, in_full=True), options.rollouts
        self._store = Store[Saved](
            folder / "cache" / "trials" if folder and not options.has_own_code else None
        )
        self._trained: dict[Representation, tuple[Representation, float]] = {}

    def _inputs(self, rows: Array) -> tuple[Observations, Tensor]:
        log, device = self.job.log, self.job.device
        return to_tensors(log.observations[rows], device), to_device(log.actions[rows], device)

    @cached_property
    def _probe(self) -> tuple[Observations, Tensor]:
        return self._inputs(thinned(self.job.log.training_rows, _PROBE_ROWS))

    def _policy_key(self, target: Target) -> str:
        if known := policy_key(target):
            return known
        with seeded(0, self.job.device):
            choice = target.choice(self._probe[0], self.job.spaces.action, 1)
        return digest(target.is_random, [choice, *_weights(target.policy)])

    def _network_key(self, network: Any) -> str:
        (observations, actions), space = self._probe, self.job.spaces.action
        inputs = observations, space.decode(actions) if isinstance(space, Joint) else actions
        outputs = Frozen(network, f"features {name_of(network)}")(*inputs[: 1 + sees_actions(network)])
        return digest("", [outputs, *_weights(network)])

    @cached_property
    def _context(self) -> str:
        policies = [self._policy_key(target) for target in self.job.targets]
        return digest((context(self.job.log, self.options, self.job.device), policies))

    def _key(self, features: Representation) -> str:
        return digest((self._context, features_key(features, self._policy_key, self._network_key)))

    def truths(self, stage: Stage) -> list[Truth]:
        """Each policy's Monte Carlo value."""
        pipeline = self.job.pipeline(replace(self.options, rollouts=self._rollouts))
        advance, found = stage("Rolling out", len(self.job.targets)), []
        for target in self.job.targets:
            key = digest((self._context, self._rollouts, self._policy_key(target)))
            saved = self._store.once(key, lambda: Saved(vars(pipeline.truth(target)), {}))  # noqa: B023
            found.append(Truth(**saved.fields))
            advance(1)
        return found

    def _store_for(self, features: Representation) -> Store[Saved]:
        own = any(self.job.training(part).has_own_code for part in features.parts if part.needs_training)
        return Store(None) if own else self._store

    def imagining(self, features: Representation, stage: Stage) -> list[bool]:
        """Whether to try `features` with imagined rows, without, or by default both ways."""
        able, wanted = self.job.can_imagine(features, stage), self.options.imagine
        return [True, False] if able and wanted is None else [able and bool(wanted)]

    def _train(self, features: Representation, key: str, stage: Stage) -> tuple[Representation, float]:
        """The trained features, which all their trials share, and the seconds that they first took."""
        if features not in self._trained:
            began = time.perf_counter()
            folder = self._folder and self._folder / "learned" / f"{safe_name(features.name)}-{key[:12]}"
            kept = kept_networks(self._folder and self._folder / "cache" / "trials" / key, key)
            trained = self.job.trained(features, stage, folder, kept)
            seconds, _ = self._store_for(features).once(key, lambda: Saved(time.perf_counter() - began, {}))
            self._trained = {features: (trained, seconds)}
        return self._trained[features]

    @torch.no_grad()
    def _points(self, pipeline: Pipeline, features: Representation) -> Tensor:
        """The leading principal components of the last policy's φ, at `shown_rows`."""
        basis = pipeline.basis(self.job.targets, features)
        phi = basis.logged(*self._inputs(shown_rows(self.job))).to_dense().double().cpu()
        centred = phi - phi.mean(0)
        values, vectors = torch.linalg.eigh(centred @ centred.T)
        return (vectors * values.clamp(min=0).sqrt()).flip(1)[:, : min(_SHOWN_COMPONENTS, basis.dim)].float()

    def run(
        self, features: Representation, ridge: float | None, imagine: bool, stage: Stage
    ) -> tuple[Trial, dict[int, Tensor], Tensor]:
        """The trial, each policy's `Estimate.held_out`, and points for the projector."""
        job, key = self.job, self._key(features)

        def work() -> Saved:
            model = (
                job.shared_model(stage, self._store, digest((self._context, "model"))) if imagine else None
            )
            trained, seconds = self._train(features, key, stage)
            # Only trained features would get traces, and be credited with what those gain.
            untraced = replace(self.options.tuning, trace_steps=1)
            pipeline = job.pipeline(replace(self.options, ridge=ridge, effort=untraced))
            began = time.perf_counter()
            found = pipeline.estimates(job.targets, replace(trained, model=model), stage)
            fields = seconds + time.perf_counter() - began, [asdict(each.result) for each in found]
            tensors = {str(k): each.held_out for k, each in enumerate(found) if each.held_out is not None}
            return Saved(fields, tensors | {"points": self._points(pipeline, trained)})

        with seeded(self.options.seed, job.device):
            (seconds, results), tensors = self._store_for(features).once(digest((key, ridge, imagine)), work)
        pairs = zip(results, job.targets, strict=True)
        policies = tuple(PolicyResult.from_fields(fields | labels(target)) for fields, target in pairs)
        names, points = (features.name, features.family or features.name), tensors.pop("points")
        trial = Trial(*names, ridge, len(job.log), self.options.seed, seconds, policies, imagine=imagine)
        return trial, {int(k): values for k, values in tensors.items()}, points

"""What a result keeps of its fit, for those who study the features."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.features.basis import Basis
from torch_ope.linear.fit import RidgeFit
from torch_ope.linear.horizon import Horizon
from torch_ope.modules import usual_precision
from torch_ope.observations import leaves, to_device, to_tensors
from torch_ope.spaces import Spaces

# At this many columns, one policy's two matrices take 23 MB.
_WIDEST_KEPT = 1200


class RawFeatures(NamedTuple):
    """A `basis` as a function of observations and actions in the environment's own form."""

    basis: Basis
    spaces: Spaces
    device: torch.device

    @usual_precision()
    def __call__(self, observations: Any, actions: Any) -> Tensor:
        """φ [N, d]. They are checked and converted as a log's columns are."""
        count, source = len(next(iter(leaves(observations).values()))), "the observations and actions"
        zeros, ended = np.zeros(count), np.ones(count, bool)
        rows = Transitions(
            observations, actions, zeros, observations, ended, ~ended, source=source, doubts=()
        )
        rows = rows.conformed(self.spaces, "the job")
        return self.basis.logged(
            to_tensors(rows.observations[:], self.device), to_device(rows.actions, self.device)
        )


@dataclass(frozen=True, eq=False)
class PolicyFit:
    """The linear fit behind one policy's value, in float64 on the CPU. The value is `nu0` · `q_weights`.

    `Sigma` [d, d], `R` [d] and `M` [d, d] are those of equation (8), on the rows as they were weighted.
    A fit of more than 1,200 columns keeps neither matrix.
    """

    R: Tensor
    nu0: Tensor
    q_weights: Tensor
    Sigma: Tensor | None = None
    M: Tensor | None = None
    features: RawFeatures | None = field(default=None, repr=False)

    @classmethod
    def of(cls, fit: RidgeFit, nu0: Tensor, span: Horizon, features: RawFeatures) -> PolicyFit:
        tensors = {"R": fit.R, "nu0": nu0, "q_weights": fit.q_weights(horizon=span.steps, gamma=span.gamma)}
        tensors |= {"Sigma": fit.Sigma, "M": fit.M} if len(fit.R) <= _WIDEST_KEPT else {}
        return cls(**{name: own.to("cpu", copy=True) for name, own in tensors.items()}, features=features)

    @classmethod
    def read(cls, tensors: dict[str, Tensor], prefix: str) -> PolicyFit | None:
        """Undo `tensors`. None if no name starts with `prefix`."""
        own: dict[str, Any] = {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}
        return cls(**own) if own else None

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        """Its tensors by name, to be saved."""
        return {
            prefix + name: own.contiguous() for name, own in vars(self).items() if isinstance(own, Tensor)
        }

    def __getstate__(self) -> dict[str, Any]:
        """The features hold users' code, which pickle may not be able to copy."""
        return vars(self) | {"features": None}

    @torch.no_grad()
    def q(self, observations: Any, actions: Any) -> Tensor:
        """Q̂ [N] at a batch of raw observations and actions, with the whole horizon to go."""
        if self.features is None:
            remedy = (
                "Use feature_rows(log, policy, features).at(observations, actions).double() @ fit.q_weights"
            )
            raise InputError("fit.q", "a fit that was saved or copied has no feature network", remedy)
        return self.features(observations, actions).double().cpu() @ self.q_weights

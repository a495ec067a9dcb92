"""Policies as analysts have them: a function of a data frame or an array, a fitted model, or a column."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor
from torch.distributions import Categorical

from torch_ope.data.names import listed
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array, leaves, nested, thinned, to_tensors
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.formats.action_table import state_keys
from torch_ope.policies.formats.base import Format, Loaded
from torch_ope.policies.target import Target
from torch_ope.spaces import raw

if TYPE_CHECKING:
    from torch_ope.data.tables.codebook import Codebook

_PROBE_ROWS = 64


@dataclass(frozen=True, eq=False)
class FramePolicy:
    """Calls `function` on observations as a "frame" or in "numpy", and numbers the actions that it names."""

    function: Callable[[Any], Any]
    inputs: str
    source: str = "the policy"
    codebook: Codebook | None = None
    # The log's discrete actions, or none if its actions are vectors or continuous.
    discrete: range = range(0)
    input_dtype = torch.float64

    def bound(self, target: Target, log: Transitions) -> Target:
        """`target` in the names of this log. Probabilities are followed, and not only the highest."""
        labels, space = log.codebook and log.codebook.actions, (log.spaces or log.guess_spaces()).action
        space = raw(space)
        discrete = range(space.start, space.start + space.n) if isinstance(space, Discrete) else range(0)
        policy = replace(self, source=target.source, codebook=log.codebook, discrete=discrete)
        target = replace(target, policy=policy)
        sample = to_tensors(thinned(log.observations, _PROBE_ROWS), torch.device("cpu"))
        if not isinstance(replace(target, stochastic=False).output(sample), Categorical):
            return target
        if labels and not hasattr(policy._returned(sample), "columns"):
            note = f"its probabilities have no names, and were read as those of {listed(map(str, labels))}"
            target = replace(target, notes=(*target.notes, note))
        return replace(target, stochastic=True)

    def _returned(self, observations: Any) -> Any:
        codebook = self.codebook
        if self.inputs == "frame":
            if codebook is None:
                cause = "it takes a data frame, but its observations do not come from a table"
                raise InputError(self.source, cause, "Give the log as a table, or use inputs: numpy")
            return self.function(codebook.frame(observations))
        if codebook and codebook.variables and not any(each.size for each in codebook.variables):
            frame = codebook.frame(observations)
            flags = frame.select_dtypes(bool).columns
            return self.function(frame.astype(dict.fromkeys(flags, int)).to_numpy(copy=True))
        return self.function(
            nested({key: x.numpy(force=True).copy() for key, x in leaves(observations).items()})
        )

    def __call__(self, observations: Any) -> Tensor | Categorical:
        returned, labels = self._returned(observations), self.codebook and self.codebook.actions
        values = np.asarray(returned)
        if values.ndim == 2 and values.shape[1] > 1 and values.dtype.kind in "bif" and self.discrete:
            return self._distribution(values, getattr(returned, "columns", None))
        if self.codebook and labels:
            values = np.broadcast_to(values.squeeze(), len(next(iter(leaves(observations).values()))))
            return torch.tensor(self.codebook.action_indices(values.tolist(), self.source, "its output"))
        if values.dtype.kind not in "biuf":
            cause = f"it returned {values.flat[0]!r}, but the log's actions are numbers"
            raise InputError(self.source, cause, "Return actions as the log has them")
        return torch.tensor(values, dtype=torch.float32 if values.dtype.kind == "f" else torch.int64)

    def _distribution(self, values: Array, names: Any) -> Categorical:
        if (odd := ~((values >= 0).all(1) & (abs(values.sum(1) - 1) < 1e-2))).any():
            cause = f"its probabilities {values[odd.argmax()].tolist()} are negative or do not sum to 1"
            raise InputError(self.source, cause, "Return one column an action, or the actions themselves")
        probabilities, codebook = torch.tensor(values, dtype=torch.float32), self.codebook
        places = np.arange(values.shape[1])
        if names is not None and codebook and codebook.actions:
            places = codebook.action_indices(list(names), self.source, "its columns")
        elif names is not None and names.dtype.kind in "biuf":
            places = np.asarray(names, np.int64) - self.discrete.start
        elif len(places) < len(self.discrete):
            actions = (codebook and codebook.actions) or self.discrete
            cause = f"it returned {len(places)} probabilities for the actions {listed(map(str, actions))}"
            raise InputError(self.source, cause, "Return a data frame with the actions as its columns")
        whole = probabilities.new_zeros(len(values), max(len(self.discrete), int(places.max()) + 1))
        return Categorical(whole.index_add_(1, torch.tensor(places), probabilities), validate_args=False)


@dataclass(frozen=True, eq=False)
class ColumnPolicy:
    """The actions in a column of the log's table, looked up by observation."""

    column: str
    keys: Array | None = None
    actions: Array | None = None

    def bound(self, target: Target, log: Transitions) -> Target:
        column, now = self.column, log.column(self.column)
        later = log.column(column, following=True)
        known = later.notna().to_numpy()
        own = np.concatenate([self._numbers(cells, log) for cells in (now, later[known])])
        following = state_keys([np.asarray(log.next_observations)])
        keys = np.concatenate([state_keys([np.asarray(log.observations)]), following[known]])
        _, first, places = np.unique(keys, return_index=True, return_inverse=True)
        if (odd := own != own[first][places]).any():
            rows = np.append(np.arange(len(log)), known.nonzero()[0] + 1)
            one, other = rows[[first[places[odd.argmax()]], odd.argmax()]] + 1
            cause = f"rows {one} and {other} have the same observation, but differ in '{column}'"
            raise InputError(log.source, cause, "Add the columns that it depends on to the observations")
        if (odd := ~np.isin(following, keys) & ~log.terminated).any():
            cause = f"'{column}' does not say what to do in the state that follows row {odd.argmax() + 1}"
            raise InputError(log.source, cause, "Give the policy as a function, or as a table of actions")
        # What is done after a termination does not count, so any action will do there.
        keys, first = np.unique(np.append(keys, following), return_index=True)
        return replace(target, policy=ColumnPolicy(column, keys, np.append(own, own[: len(log)])[first]))

    def _numbers(self, cells: Any, log: Transitions) -> Array:
        if log.codebook and log.codebook.actions:
            return log.codebook.action_indices(cells, log.source, self.column)
        if (odd := cells.isna().to_numpy() | (cells.dtype.kind not in "biuf")).any():
            cause = f"'{self.column}' is {cells.iloc[odd.argmax()]!r} at row {odd.argmax() + 1}"
            raise InputError(log.source, cause, "Give it a number in each row, as the log's actions have")
        return cells.to_numpy(np.float32 if log.actions.dtype.kind == "f" else np.int64)

    def __call__(self, observations: Tensor) -> Tensor:
        if self.keys is not None and self.actions is not None:
            keys = state_keys([observations.numpy(force=True)])
            places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            if (self.keys[places] == keys).all():
                return torch.as_tensor(self.actions[places])
        cause = "a column gives actions only for the rows of its own table"
        raise InputError(self.column, cause, "Give the policy as a function")


def _load_model(model: Any, spec: PolicySpec) -> Loaded:
    """It predicts as it was fitted: from named columns or from an array. If `stochastic`, it is sampled."""
    names = getattr(model, "feature_names_in_", None)

    def predict(observations: Any) -> Any:
        import pandas

        given = observations if names is None else observations[list(names)]
        given = given[:, None] if given.ndim == 1 else given
        if spec.stochastic and hasattr(model, "predict_proba"):
            return pandas.DataFrame(model.predict_proba(given), columns=model.classes_)
        return model.predict(given)

    return Loaded(FramePolicy(predict, spec.inputs or ("numpy" if names is None else "frame")))


def _load_function(function: Any, spec: PolicySpec) -> Loaded:
    return Loaded(FramePolicy(function, spec.inputs) if spec.inputs else function)


FUNCTION = Format[Any]("an nn.Module or a function", callable, _load_function, (), ("action_units", "inputs"))
MODEL = Format[Any](
    "a fitted scikit-learn model",
    lambda model: hasattr(model, "__sklearn_tags__"),
    _load_model,
    (),
    ("inputs",),
)

"""What the `features` setting can say."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from torch_ope.dynamics.trained import TrainedModel
from torch_ope.errors import InputError, summary
from torch_ope.features.learned import LearnedFeatures, load_features
from torch_ope.features.learning.objectives import Objective, is_objective
from torch_ope.features.protocol import FeatureMap, StateFeatureMap
from torch_ope.limits import MOST_FEATURES
from torch_ope.options.jobs import OBJECTIVE_NAMES
from torch_ope.options.validation import check_number
from torch_ope.policies.factories import resolve
from torch_ope.policies.target import Target

_One = str | PathLike[str] | LearnedFeatures | type[Objective] | FeatureMap | StateFeatureMap
FeaturesLike = _One | Sequence[_One]
"""A name such as "agent+fourier:64", a saved network, an objective to train for, a network, or several."""

Lend = Callable[[str | None], Target]
"""Finds the agent that a path or a policy's name means; with none, the last policy."""

_OBJECTIVE = f"(?:{'|'.join(OBJECTIVE_NAMES)})"
_LAYER, _LENDER, _SIZE = "(?::(?P<argument>[^@]*))?", "(?:@(?P<lender>.+))?", r"(?::(?P<size>\d{1,9}))?"
# What may follow each kind's name, and how the manual writes that.
_KINDS = {
    "learned": (rf"(?::(?P<argument>{_OBJECTIVE}(?:\+{_OBJECTIVE})*))?{_SIZE}", "[:OBJECTIVE][:D]"),
    "agent": (_LAYER + _LENDER, "[:LAYER][@PATH]"),
    "actor": (_LENDER, "[@PATH]"),
    "untrained": (_LAYER + _LENDER, "[:LAYER][@PATH]"),
    "observations": ("", ""),
    "fourier": (_SIZE, "[:D]"),
    "polynomial": (_SIZE, "[:DEGREE]"),
    "tiles": (_SIZE, "[:D]"),
    "onehot": ("", ""),
    "states": ("", ""),
}
TABLES = ("onehot", "states")
_REDUCED = r"^pca:(\d{1,9})(?::|$)"
_SIZED = ("learned", "fourier", "tiles")
_FACTORY = r"(?:[\w.]+|.+\.py):[^\W\d][\w.]*"
_CHOICES = (
    f"Use {', '.join(kind + usage for kind, (_, usage) in _KINDS.items())}, module:factory or a saved "
    f"network's path. Join several with +, and put pca:D: in front to reduce them. The objectives are "
    f"{', '.join(OBJECTIVE_NAMES)}"
)


@dataclass(frozen=True, eq=False)
class Part:
    """One feature map. `argument` is a layer or an objective, and `network` is the user's or a trained one.

    An agent's layer with no `lender` is read from each policy in turn.
    """

    kind: str
    argument: Any = None
    size: int | None = None
    lender: Target | None = None
    network: Any = None

    @property
    def needs_training(self) -> bool:
        return self.kind == "learned" and self.network is None

    @property
    def differs_by_policy(self) -> bool:
        return self.kind in ("agent", "actor") and self.lender is None


@dataclass(frozen=True, eq=False)
class Representation:
    """The `parts` side by side, cut to that many principal `components`. A resized one keeps its `family`.

    `model` is the transition model that lends it imagined rows.
    """

    name: str
    parts: tuple[Part, ...]
    components: int | None = None
    family: str | None = None
    model: TrainedModel | None = None

    @property
    def alone(self) -> str | None:
        """The kind of its one part, if it is no more than that."""
        return self.parts[0].kind if len(self.parts) == 1 and self.components is None else None

    @property
    def needs_training(self) -> bool:
        return any(part.needs_training for part in self.parts)

    @property
    def learned(self) -> list[LearnedFeatures]:
        return [part.network for part in self.parts if isinstance(part.network, LearnedFeatures)]

    def resized(self, dim: int) -> Representation:
        """With `dim` features, by its own means if it has any, and otherwise by PCA. A table has no size."""
        part = self.parts[0]
        if self.alone in TABLES:
            return self
        if self.alone in _SIZED and part.network is None:
            name = f"{re.sub(r':[0-9]+$', '', self.name)}:{dim}"
            return Representation(name, (replace(part, size=dim),), family=self.name)
        return Representation(f"pca:{dim}:{re.sub(_REDUCED, '', self.name)}", self.parts, dim, self.name)


def name_of(network: object) -> str:
    if isinstance(network, LearnedFeatures):
        return network.source
    return getattr(network, "__name__", type(network).__name__)


def _refusal(setting: object) -> InputError:
    return InputError("--features", f"'{setting}' is not a feature map", _CHOICES)


def _built(factory: str) -> Any:
    """The named network, or what the named class or function makes when it needs no arguments."""
    try:
        found = resolve(factory)
    except InputError as error:
        raise InputError("--features", error.args[1], _CHOICES) from error
    try:
        needs = isinstance(found, nn.Module) or any(
            given.default is given.empty and given.kind is not given.VAR_KEYWORD
            for given in inspect.signature(found).parameters.values()
            if given.kind is not given.VAR_POSITIONAL
        )
        network = found if needs and not isinstance(found, type) else found()
        if not callable(network):
            raise TypeError(f"it gave a {type(network).__name__}")
    except Exception as error:
        remedy = "Name a network, or a function of no arguments that returns one"
        raise InputError("--features", f"'{factory}' makes no network ({summary(error)})", remedy) from error
    return network


def _size(text: str | None) -> int | None:
    size = None if text is None else int(text)
    check_number("features", size, 1, MOST_FEATURES, whole=True)
    return size


def _kind(text: str) -> str | None:
    name = re.split("[:@+]", text)[0]
    return name if name in _KINDS else None


def _part(text: str, lend: Lend) -> Part:
    if kind := _kind(text):
        if not (match := re.fullmatch(kind + _KINDS[kind][0], text)):
            raise _refusal(text)
        found = match.groupdict()
        lender = lend(found["lender"]) if found.get("lender") or kind == "untrained" else None
        return Part(kind, found.get("argument") or None, _size(found.get("size")), lender)
    exists = Path(text).expanduser().exists()
    if not exists and re.fullmatch(_FACTORY, text):
        return Part("own", network=_built(text))
    if not text or not (exists or re.search(r"[/\\.]", text)):
        raise _refusal(text)
    return Part("learned", network=load_features(text))


def _words(text: str) -> list[str]:
    """`text` cut at each +, but for those inside an objective or inside a path that exists."""
    pieces, words = re.split(rf"\+(?!{_OBJECTIVE}(?:[:+]|$))", text), []
    while pieces:
        joined = ["+".join(pieces[:count]) for count in range(1, len(pieces) + 1)]
        paths = [word.partition("@")[2] if _kind(word) else word for word in joined]
        last = max(
            (i for i, path in enumerate(paths) if path and Path(path).expanduser().exists()), default=0
        )
        words.append(joined[last])
        del pieces[: last + 1]
    return words


def parse(setting: object, lend: Lend) -> Representation:
    if isinstance(setting, str):
        reduced = re.match(_REDUCED, setting)
        text = (setting[reduced.end() :] or "observations") if reduced else setting
        components = _size(reduced[1]) if reduced else None
        parts = tuple(_part(word, lend) for word in _words(text))
        found = Representation(f"pca:{components}:{text}" if reduced else text, parts, components)
    elif isinstance(setting, list | tuple) and setting:
        several = [parse(each, lend) for each in setting]
        if any(each.components for each in several):
            raise InputError("--features", "pca applies to the whole", "Give one string that starts with it")
        found = Representation("+".join(e.name for e in several), sum((e.parts for e in several), ()))
    elif isinstance(setting, PathLike | LearnedFeatures):
        network = setting if isinstance(setting, LearnedFeatures) else load_features(setting)
        found = Representation(network.source, (Part("learned", network=network),))
    elif is_objective(setting):
        found = Representation(f"learned:{setting.name}", (Part("learned", setting),))
    elif callable(setting):
        found = Representation(name_of(setting), (Part("own", network=setting),))
    else:
        raise _refusal(setting)
    if not found.alone and any(part.kind in TABLES for part in found.parts):
        raise InputError("--features", "a table such as onehot already spans every function", "Use it alone")
    return found

"""What every format is made of: a way to recognise its checkpoints, and a way to load them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from torch_ope.errors import InputError
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.formats.legacy_torch import is_legacy
from torch_ope.policies.formats.weights import members, safe_load


@dataclass(frozen=True)
class Checkpoint:
    """A file, with the parts of its content by which formats recognise it."""

    path: Path

    @cached_property
    def head(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(64)

    @cached_property
    def members(self) -> list[str]:
        """The names in it, if it is a zip."""
        with self.path.open("rb") as file:
            return members(file, self.path)

    @property
    def is_from_torch_save(self) -> bool:
        return is_legacy(self.head) or any(name.endswith("/data.pkl") for name in self.members)

    @cached_property
    def tensors(self) -> Any:
        """What `torch.save` wrote to it; None unless that is tensors and plain values alone."""
        if self.is_from_torch_save:
            with suppress(InputError), self.path.open("rb") as file:
                return safe_load(file, self.path, "it", "")
        return None


class Loaded(NamedTuple):
    """A policy on the CPU, with what its files say of it.

    `env` is the environment that its folder names. `scaled` is as in `Target`.
    """

    policy: Any
    step: int | None = None
    normalizer: Path | None = None
    env: str | None = None
    notes: tuple[str, ...] = ()
    scaled: bool | None = False


@dataclass(frozen=True)
class Format[Source]:
    """One kind of `Checkpoint`, or of Python object, that holds a policy.

    `suffixes` pick its files out of a run's folder, and name the format of one too damaged to recognise.
    `options` are those of `PolicySpec` that it takes, beyond the ones that every policy does.
    """

    name: str
    recognises: Callable[[Source], bool]
    load: Callable[[Source, PolicySpec], Loaded]
    suffixes: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

"""Reading tensors from a checkpoint, without running its code or trusting its sizes."""

import zipfile
from collections.abc import Iterator, Mapping
from typing import IO, Any

import torch
from torch import Tensor

from torch_ope.errors import InputError
from torch_ope.limits import MOST_CHECKPOINT_BYTES, check_limit
from torch_ope.policies.formats.legacy_torch import is_legacy, load_legacy

_SMALLER = "Save the policy alone"


def members(file: IO[bytes], source: object) -> list[str]:
    """The names in a zip that is not too large when unpacked; none if it is no zip."""
    names = []
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            size, names = sum(member.file_size for member in archive.infolist()), archive.namelist()
        check_limit(source, size, MOST_CHECKPOINT_BYTES, "bytes when unpacked", _SMALLER)
    file.seek(0)
    return names


def safe_load(file: IO[bytes], source: object, what: str, remedy: str) -> Any:
    """The tensors and plain values that `torch.save` wrote. Anything else is refused."""
    members(file, source)
    legacy = is_legacy(file.read(32))
    file.seek(0)
    try:
        return load_legacy(file) if legacy else torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:
        # torch's own message advises turning `weights_only` off.
        raise InputError(
            source, f"{what} is damaged, or holds more than tensors and could run code", remedy
        ) from error


def checked(weights: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """A state dict whose tensors are finite, and no larger than their file may be."""
    check_limit(
        source, sum(w.nbytes for w in weights.values()), MOST_CHECKPOINT_BYTES, "bytes of weights", _SMALLER
    )
    for name, weight in weights.items():
        if not weight.isfinite().all():
            raise InputError(source, f"the weights '{name}' are NaN or infinite", "Leave this one out")
    return dict(weights)


def state_dicts(content: Any, depth: int = 0) -> Iterator[Mapping[str, Tensor]]:
    """The state dicts in what was saved, whether alone or under keys such as 'model'."""
    if isinstance(content, Mapping) and content and all(isinstance(w, Tensor) for w in content.values()):
        yield content
    elif isinstance(content, Mapping | tuple | list) and depth < 2:
        for part in content.values() if isinstance(content, Mapping) else content:
            yield from state_dicts(part, depth + 1)

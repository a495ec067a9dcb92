"""Plain PyTorch files: weights for a network that the user names, and the formats that hold code."""

import io
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from torch_ope.errors import InputError, summary
from torch_ope.limits import MOST_CHECKPOINT_BYTES, check_limit
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.factories import importable, resolve
from torch_ope.policies.formats.base import Checkpoint, Format, Loaded
from torch_ope.policies.formats.networks import in_batches
from torch_ope.policies.formats.weights import checked, safe_load, state_dicts

_TRUST = "Pass --allow_code if you trust the file"
# What torch.compile and DistributedDataParallel put before each name.
_PREFIXES = ("", "_orig_mod.", "module.")


class _Exported(nn.Module):
    """A `torch.export` program. One that takes a single size of batch is called as often as it takes."""

    def __init__(self, saved: bytes, device: torch.device | str = "cpu") -> None:
        from torch.export.passes import move_to_device_pass

        super().__init__()
        with warnings.catch_warnings(action="ignore"):
            program = move_to_device_pass(torch.export.load(io.BytesIO(saved)), device)
            # Hooks never fire on `program.module()`, so its layers could not serve as features.
            network = torch.export.unflatten(program)
        for name, child in network.named_children():
            self.add_module(name, child)
        self._saved, self._device, self._run = saved, device, network.__call__
        first = next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
        self._rows = first.meta["val"].shape[0]

    def forward(self, observations: Any) -> Any:
        fixed = isinstance(self._rows, int)
        return in_batches(self._run, observations, self._rows) if fixed else self._run(observations)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Exported:
        return _Exported(self._saved, self._device)

    def to(self, device: torch.device) -> _Exported:  # type: ignore[override]
        """The program on `device`. Its graph names devices too, which `nn.Module.to` would leave."""
        return _Exported(self._saved, device)


def _filled(content: Any, factory: Any, path: Path) -> nn.Module:
    """The factory's network, holding the one state dict in `content` that fits it."""
    make = resolve(factory)
    try:
        with torch.random.fork_rng([]):
            network = make()
    except Exception as error:
        cause = f"'{factory}' failed when called with no arguments ({summary(error)})"
        raise InputError("--factory", cause, "Name a function that builds the network") from error
    if not isinstance(network, nn.Module):
        raise InputError("--factory", f"'{factory}' made a {type(network).__name__}", "Return an nn.Module")
    wanted = {name: weight.shape for name, weight in network.state_dict().items()}
    fitting = []
    for weights in state_dicts(content):
        renamed = ({name.removeprefix(prefix): w for name, w in weights.items()} for prefix in _PREFIXES)
        fitting += [found for found in renamed if {name: w.shape for name, w in found.items()} == wanted][:1]
    if not fitting:
        saved = {name: w.shape for name, w in next(state_dicts(content), {}).items()}
        odd = min((name for name in {*wanted, *saved} if wanted.get(name) != saved.get(name)), default="")
        cause = f"its weights do not fit the network of '{factory}', as at '{odd}'"
        raise InputError(path, cause, "Build the network as it was trained")
    if len(fitting) > 1:
        cause = f"{len(fitting)} of its state dicts fit the network of '{factory}'"
        raise InputError(path, cause, "Save the policy's own state dict alone")
    network.load_state_dict(checked(fitting[0], path))
    return network


def _is_exported(checkpoint: Checkpoint) -> bool:
    marks = ("archive_format", "serialized_exported_program.json")
    return any(name.rpartition("/")[2] in marks for name in checkpoint.members)


def _is_safetensors(checkpoint: Checkpoint) -> bool:
    """Whether it opens with a header's length, and then JSON."""
    return checkpoint.head[4:10] == b'\0\0\0\0{"'


def _content(checkpoint: Checkpoint, allow_code: bool) -> Any:
    path = checkpoint.path
    check_limit(path, path.stat().st_size, MOST_CHECKPOINT_BYTES, "bytes", "Save the policy alone")
    if any(name.endswith("/constants.pkl") for name in checkpoint.members):
        cause = "it is TorchScript, from torch.jit or d3rlpy's save_policy, which torch no longer reads"
        remedy = "Give what d3rlpy's save wrote, a state dict with --factory, ONNX, or a torch.export program"
        raise InputError(path, cause, remedy)
    if checkpoint.tensors is not None:
        return checkpoint.tensors
    with path.open("rb") as file:
        if _is_safetensors(checkpoint):
            return safetensors.torch.load(file.read())
        if _is_exported(checkpoint):
            if not allow_code:
                raise InputError(path, "it is a torch.export program, which can run code when loaded", _TRUST)
            return _Exported(file.read())
        if allow_code:
            with importable(Path()):
                return torch.load(file, map_location="cpu", weights_only=False)
        return safe_load(file, path, "it", f"Save a state dict and give --factory. Or: {_TRUST.lower()}")


def _load(checkpoint: Checkpoint, spec: PolicySpec) -> Loaded:
    content = _content(checkpoint, bool(spec.allow_code))
    if isinstance(content, nn.Module):
        return Loaded(content)
    if spec.factory is None:
        remedy = "Name a function that builds it, with --factory module:name"
        raise InputError(checkpoint.path, "it holds weights, but not the network that they are for", remedy)
    return Loaded(_filled(content, spec.factory, checkpoint.path))


FILE = Format[Checkpoint](
    "a PyTorch file",
    lambda checkpoint: (
        checkpoint.is_from_torch_save or _is_exported(checkpoint) or _is_safetensors(checkpoint)
    ),
    _load,
    (".pt2", ".safetensors", ".pt", ".pth"),
    ("action_units",),
)

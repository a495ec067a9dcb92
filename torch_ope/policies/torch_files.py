"""Plain PyTorch files: weights for a network that the user names, and the formats that hold code."""

import warnings
from operator import itemgetter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from torch_ope.errors import InputError, summary
from torch_ope.limits import MOST_CHECKPOINT_BYTES, check_limit
from torch_ope.observations import each, parts
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.factories import importable, resolve
from torch_ope.policies.weights import checked, members, refuse_recurrent, safe_load, state_dicts

_TRUST = "Pass --allow_code if you trust the file"
# What torch.compile and DistributedDataParallel put before each name.
_PREFIXES = ("", "_orig_mod.", "module.")


class _FixedBatch(nn.Module):
    """An exported program that takes one size of batch, called as often as it takes."""

    def __init__(self, program: nn.Module, size: int) -> None:
        super().__init__()
        self.program, self._size = program, size

    def forward(self, observations: Any) -> Tensor:
        first = parts(observations)[0]
        rows = torch.arange(len(first) + -len(first) % self._size, device=first.device) % len(first)
        outputs = [self.program(each(itemgetter(at), observations)) for at in rows.split(self._size)]
        return torch.cat(outputs)[: len(first)]


def _exported(path: Path, device: torch.device) -> nn.Module:
    from torch.export.passes import move_to_device_pass

    with path.open("rb") as file:
        program = move_to_device_pass(torch.export.load(file), device)
    # Hooks never fire on `program.module()`, so its layers could not serve as features.
    network: nn.Module = torch.export.unflatten(program)
    first = next(node for node in program.graph.nodes if node.name in program.graph_signature.user_inputs)
    size = first.meta["val"].shape[0]
    return _FixedBatch(network, size) if isinstance(size, int) else network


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


def load_torch(path: Path, spec: PolicySpec, device: torch.device) -> nn.Module:
    check_limit(path, path.stat().st_size, MOST_CHECKPOINT_BYTES, "bytes", "Save the policy alone")
    with path.open("rb") as file:
        names = {name.rpartition("/")[2] for name in members(file, path)}
        if names & {"archive_format", "serialized_exported_program.json"}:
            if not spec.allow_code:
                raise InputError(path, "it is a torch.export program, which can run code when loaded", _TRUST)
            with warnings.catch_warnings(action="ignore"):
                return _exported(path, device)
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load(file.read())
        elif spec.allow_code:
            with importable(Path()):
                content = torch.load(file, map_location="cpu", weights_only=False)
        else:
            content = safe_load(
                file, path, "it", f"Save a state dict and give --factory. Or: {_TRUST.lower()}"
            )
    if isinstance(content, nn.Module):
        return content.to(device)
    for weights in state_dicts(content):
        refuse_recurrent(weights, path)
    if spec.factory is None:
        remedy = "Name a function that builds it, with --factory module:name"
        raise InputError(path, "it holds weights, but not the network that they are for", remedy)
    return _filled(content, spec.factory, path).to(device)

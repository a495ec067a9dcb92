"""The formats of policies, in the order in which they are asked whether they recognise one."""

from pathlib import Path
from typing import Any

from torch_ope.errors import InputError, reading
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.formats import action_table, cleanrl, d3rlpy, data_frames, onnx_graph, pytorch
from torch_ope.policies.formats.base import Checkpoint, Format, Loaded
from torch_ope.policies.formats.sb3 import loader as sb3

FILES: tuple[Format[Checkpoint], ...] = (
    sb3.FILE,
    d3rlpy.FILE,
    cleanrl.FILE,
    pytorch.FILE,
    onnx_graph.FILE,
    action_table.FILE,
)
OBJECTS: tuple[Format[Any], ...] = (
    sb3.OBJECT,
    data_frames.MODEL,
    data_frames.FUNCTION,
)
_FORMAT_OPTIONS = {option for each in (*FILES, *OBJECTS) for option in each.options}


def format_of(checkpoint: Checkpoint) -> Format[Checkpoint] | None:
    """The format that recognises the file's content; failing that, the one that its suffix suggests."""
    suggested = next((each for each in FILES if checkpoint.path.suffix.lower() in each.suffixes), None)
    with reading(checkpoint.path, suggested.name if suggested else "a checkpoint"):
        return next((each for each in FILES if each.recognises(checkpoint)), suggested)


def _refuse_unused(spec: PolicySpec, found: Format[Any], source: object) -> None:
    for option in sorted(_FORMAT_OPTIONS - set(found.options)):
        if spec.normalizer_file if option == "normalizer" else getattr(spec, option):
            takers = " or ".join(each.name for each in (*FILES, *OBJECTS) if option in each.options)
            raise InputError(source, f"{option} applies to {takers}", "Leave it out for this policy")


def from_file(path: Path, spec: PolicySpec) -> Loaded:
    checkpoint = Checkpoint(path)
    if (found := format_of(checkpoint)) is None:
        remedy = f"Give one of these: {', '.join(each.name for each in FILES)}"
        raise InputError(path, "it is in no known format of policy", remedy)
    _refuse_unused(spec, found, path)
    with reading(path, found.name):
        return found.load(checkpoint, spec)


def from_object(policy: Any, spec: PolicySpec) -> Loaded:
    name = type(policy).__name__
    if (found := next((each for each in OBJECTS if each.recognises(policy)), None)) is None:
        remedy = f"Give a path, or {', or '.join(each.name for each in OBJECTS)}"
        raise InputError("--policies", f"an entry of type {name} is not a policy", remedy)
    _refuse_unused(spec, found, name)
    return found.load(policy, spec)

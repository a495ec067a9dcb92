"""ONNX graphs, run by ONNX Runtime on the CPU."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torch_ope.errors import InputError, summary
from torch_ope.limits import MOST_CHECKPOINT_BYTES, check_limit
from torch_ope.observations import Observations, keyed
from torch_ope.options.policies import PolicySpec
from torch_ope.policies.formats.base import Checkpoint, Format, Loaded
from torch_ope.policies.formats.networks import in_batches
from torch_ope.policies.formats.sb3.normalizer_search import normalizers_in
from torch_ope.policies.normalizers import load_normalizer

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_RANDOM = ("Random", "Multinomial", "Bernoulli")
_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Cast", "Expand")
# A graph that ends in a linear layer, or in a rescaling of its own, acts in the environment's units.
_AFFINE = ("Gemm", "MatMul", "Conv", "Add", "Sub", "Mul", "Div")


def _messages(message: Any) -> Iterator[Any]:
    """A protobuf message and all those within it, so that subgraphs and functions are not passed over."""
    yield message
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in value if field.is_repeated else [value]:
                yield from _messages(part)


def _refuse_outside_parts(model: Any, path: Path) -> None:
    own = {function.domain for function in model.functions}
    for part in _messages(model):
        if getattr(part, "external_data", None) or getattr(part, "data_location", 0):
            remedy = "Export it with external_data=False, or join them: onnx.save(onnx.load(FILE), FILE)"
            raise InputError(
                path, "its ONNX graph keeps weights in other files, which are not opened", remedy
            )
        if hasattr(part, "op_type") and part.domain not in (*_STANDARD_DOMAINS, *own):
            cause = f"its ONNX graph has the custom operator {part.domain}::{part.op_type}"
            raise InputError(path, cause, "Export it with standard operators alone")


def _nodes_behind(graph: Any, output: str) -> list[Any]:
    """The nodes that `output` is computed from, last first."""
    needed, nodes = {output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            needed.update(node.input)
    return nodes


class OnnxPolicy:
    """One output of a graph, as a function of observations. Several inputs are the parts of a Dict."""

    def __init__(self, model: Any, output: str, normalizer: nn.Module | None, path: Path) -> None:
        from onnx.helper import tensor_dtype_to_np_dtype

        self._normalizer, self._output, self._path = normalizer or nn.Identity(), output, path
        constants = {tensor.name for tensor in model.graph.initializer}
        inputs = {one.name: one.type.tensor_type for one in model.graph.input if one.name not in constants}
        self._types = {name: tensor_dtype_to_np_dtype(kind.elem_type) for name, kind in inputs.items()}
        shapes = {name: [axis.dim_value for axis in kind.shape.dim] for name, kind in inputs.items()}
        self._session, self._rows = self._open(model), next(iter(shapes.values()))[0]
        if self._rows:
            self._free_batch_axis(model, list(inputs.values()), shapes)

    @staticmethod
    def _open(model: Any) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def _free_batch_axis(self, model: Any, inputs: list[Any], shapes: dict[str, list[int]]) -> None:
        """Run a graph that was exported for one size of batch on whole batches, if it then acts the same."""
        fixed, random = self._session, np.random.default_rng(0)
        for kind in inputs:
            kind.shape.dim[0].dim_param = "rows"
        for one in model.graph.output:
            one.type.tensor_type.ClearField("shape")
        model.graph.ClearField("value_info")
        sample = {
            name: torch.as_tensor(2 * random.random((7 * self._rows, *shape[1:])))
            for name, shape in shapes.items()
        }
        with suppress(InputError, AssertionError):
            expected = in_batches(self._run, sample, self._rows)
            self._session = self._open(model)
            torch.testing.assert_close(self._run(sample), expected, rtol=1e-3, atol=1e-4)
            self._rows = 0
        self._session = fixed if self._rows else self._session

    def _run(self, inputs: dict[str, Tensor]) -> Tensor:
        feed = {name: inputs[name].numpy(force=True).astype(kind) for name, kind in self._types.items()}
        try:
            return torch.as_tensor(self._session.run([self._output], feed)[0])
        except Exception as error:
            cause = f"its ONNX graph failed on {[list(x.shape) for x in feed.values()]} ({summary(error)})"
            raise InputError(self._path, cause, "Check that it was made for this environment") from error

    def __call__(self, observations: Observations) -> Tensor:
        given = keyed(self._normalizer(observations))
        if len(given) == len(self._types) == 1:
            given = dict(zip(self._types, given.values(), strict=True))
        if missing := sorted(self._types.keys() - given.keys()):
            cause = f"its ONNX graph takes {', '.join(missing)}, which are not parts of the observations"
            raise InputError(self._path, cause, "Export it with one input, or with each named as its part")
        return in_batches(self._run, given, self._rows) if self._rows else self._run(given)


def _load(checkpoint: Checkpoint, spec: PolicySpec) -> Loaded:
    path = checkpoint.path
    try:
        import onnx
        import onnxruntime  # noqa: F401
    except ModuleNotFoundError as error:
        remedy = "Install this package's 'onnx' extra, or run: pip install onnx onnxruntime"
        raise InputError(path, f"an ONNX graph needs {error.name}", remedy) from error
    check_limit(path, path.stat().st_size, MOST_CHECKPOINT_BYTES, "bytes", "Export the policy alone")
    model = onnx.load_model_from_string(path.read_bytes())
    _refuse_outside_parts(model, path)
    if spec.normalizer is None and (beside := next(normalizers_in(path.parent), None)):
        cause = f"its ONNX graph does not say whether it was trained with {beside.name}, which is beside it"
        raise InputError(path, cause, "Name that with --normalizer FILE, or pass --normalizer none")
    names = [one.name for one in model.graph.output]
    output = next((name for name in names if "action" in name.lower()), names[0])
    operators = [node.op_type for node in _nodes_behind(model.graph, output)]
    if any(operator.startswith(_RANDOM) for operator in operators):
        cause = "its ONNX graph draws random numbers, which a seed would not repeat"
        raise InputError(path, cause, "Export its deterministic action, and use epsilon or action_noise")
    last = next((operator for operator in operators if operator not in _RESHAPING), "")
    policy = OnnxPolicy(model, output, load_normalizer(spec.normalizer_file), path)
    return Loaded(policy, normalizer=spec.normalizer_file, scaled=False if last in _AFFINE else None)


def _recognises(checkpoint: Checkpoint) -> bool:
    """Whether it opens with protobuf's tag for the IR version, that version, and the tag of a later field."""
    head = checkpoint.head
    return len(head) > 2 and head[0] == 0x08 and head[1] < 0x20 and head[2] in b"\x12\x1a\x22\x28\x32\x3a"


FILE = Format("an ONNX graph", _recognises, _load, (".onnx",), ("normalizer", "action_units"))

"""The quickest float32 kernels that torch ships for the CPU.

torch sends matrix products and tanh to MKL. On AMD processors with AVX-512, oneDNN runs the products twice
as fast, and tanh five times as fast. Without it, tanh is 2.5 times as fast by way of the sigmoid.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad
from torch.overrides import TorchFunctionMode

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN builds a kernel for each new shape, which a smaller product does not repay.
_LEAST_WORK, _FEWEST_ROWS = 2**22, 512
# It keeps only so many kernels, so the lengths of a log's many pieces are rounded up to this.
_ROUND = 256
# A Gram matrix is computed in strips, each down to its diagonal. Multiples of this width fill the registers.
_STRIP, _MOST_STRIPS = 64, 8
# The most numbers that pass between two layers at once.
_TILE = 2**18


def _tanh_(values: Tensor) -> Tensor:
    return values.tanh_() if values.is_mkldnn else values.mul_(2).sigmoid_().mul_(2).sub_(1)


_FUSED: dict[type, Callable[[Tensor], Tensor]] = {nn.Tanh: _tanh_, nn.ReLU: torch.relu_}


def _plain(*tensors: Tensor) -> bool:
    """Whether they are dense float32 on the CPU, outside autocast, `torch.compile` and `torch.func`."""
    return (
        not torch.compiler.is_compiling()
        and not torch.is_autocast_enabled("cpu")
        and all(
            type(x) in (Tensor, torch.nn.Parameter)
            and x.is_cpu
            and x.dtype == torch.float32
            and x.layout == torch.strided
            and torch.func.debug_unwrap(x, recurse=False) is x
            for x in tensors
        )
    )


def _is_large(left: Tensor, right: Tensor, least: int) -> bool:
    """Whether they make a plain product of at least that many multiply-adds."""
    large = left.ndim == right.ndim == 2 and left.numel() * right.shape[1] >= least
    return large and left.shape[1] == len(right) and _plain(left, right)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return _HAS_ONEDNN and _is_large(left, right, _LEAST_WORK)


def padding(rows: int, device: torch.device) -> int:
    """How many rows to add, so that products of this length reuse a kernel."""
    return -rows % _ROUND if _HAS_ONEDNN and device.type == "cpu" and rows >= _FEWEST_ROWS else 0


def repeats(left: Tensor) -> bool:
    """Whether the sums along `left` [d, n] have few distinct terms, whose float32 roundings would add up."""
    if not _plain(left) or left.shape[1] < _FEWEST_ROWS:
        return False
    sample = left.detach()[:, :: left.shape[1] // 48]
    terms = [x for x in (torch.arange(1, len(left) + 1, dtype=left.dtype).sqrt() @ sample).tolist() if x]
    return 4 * len(set(terms)) < 3 * len(terms)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's public way to oneDNN copies both ways, which takes up to twice as long for one product."""
    weight = right.T if right.T.is_contiguous() else right.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, bias, "none", [], "")


class _Product(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(left: Tensor, right: Tensor) -> Tensor:
        return _onednn(left.detach(), right.detach())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (gradient,) = ctx.saved_tensors, gradients
        return (
            product(gradient, right.T) if ctx.needs_input_grad[0] else None,
            product(left.T, gradient) if ctx.needs_input_grad[1] else None,
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        left, right = ctx.saved_tensors
        return product(tangents[0], right) + product(left, tangents[1])


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, as a dense tensor. It is quickest where `left` is contiguous."""
    if right.is_sparse:
        # torch warns that the sparse layout which it uses inside is in beta.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return (left @ right).to_dense()
    return _Product.apply(left, right) if _suits_onednn(left, right) else left @ right


def symmetric_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T for two [d, n], where that is known to be symmetric."""
    dim = len(left)
    width = _STRIP * max(dim // (_MOST_STRIPS * _STRIP), 1 if left.is_cpu else 2)
    if dim < 2 * width or left.is_sparse or left.numel() * width < 4 * _LEAST_WORK:
        return product(left, right.t())
    # What does not fill a strip goes first, where the strips are shortest.
    edges = sorted({0, *range(dim % width, dim + 1, width)})
    strips = [
        pad(product(left[:end], right[first:end].T), (0, 0, 0, dim - end)) for first, end in pairwise(edges)
    ]
    upper = torch.cat(strips, 1)
    return upper.triu() + upper.triu(1).T


class _QuickLayers(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and not kwargs and _suits_onednn(args[0], args[1].t()):
            return _onednn(args[0], args[1].T, *args[2:])
        if func in (torch.tanh, Tensor.tanh) and not kwargs and _plain(args[0]) and args[0].ndim == 2:
            return args[0].to_mkldnn().tanh_().to_dense()
        return func(*args, **kwargs or {})


def quick_layers(batch: Tensor) -> AbstractContextManager[Any]:
    """Inside, networks use these kernels, if `batch` is large and no gradient is wanted."""
    wanted = _HAS_ONEDNN and batch.is_cpu and len(batch) >= _FEWEST_ROWS and not torch.is_grad_enabled()
    return _QuickLayers() if wanted else nullcontext()


def is_bare(module: nn.Module) -> bool:
    """Whether nothing would notice if its `forward` were done another way. torch has no public test."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _through(steps: list[tuple[nn.Linear, Callable[[Tensor], Tensor]]], inputs: Tensor) -> Tensor:
    """Linear layers with their activations, on so few rows at a time that those between stay in the cache."""

    def tile(rows: Tensor) -> Tensor:
        rows = rows.to_mkldnn() if _HAS_ONEDNN else rows
        for layer, activate in steps:
            rows = activate(linear(rows, layer.weight, layer.bias))
        return rows.to_dense()

    widest = max((layer.out_features for layer, _ in steps[:-1]), default=1)
    size = max(_TILE // widest, _FEWEST_ROWS)
    return tile(inputs) if len(inputs) <= size else torch.cat([tile(rows) for rows in inputs.split(size)])


class Fused(nn.Sequential):
    """Where no gradient is wanted, linear layers and their activations run in place, a tile at a time."""

    def forward(self, inputs: Any) -> Any:
        if not isinstance(inputs, Tensor) or torch.is_grad_enabled() or inputs.shape[:1] < (_FEWEST_ROWS,):
            return nn.Sequential.forward(self, inputs)
        layers = list(self)
        while layers:
            steps = []
            for layer, then in zip(layers[::2], layers[1::2], strict=False):
                if not (
                    type(layer) is nn.Linear and type(then) in _FUSED and is_bare(layer) and is_bare(then)
                ):
                    break
                steps.append((layer, _FUSED[type(then)]))
            if (
                steps
                and isinstance(inputs, Tensor)
                and _is_large(inputs, steps[0][0].weight.T, _LEAST_WORK // 16)
                and _plain(*(layer.weight for layer, _ in steps))
            ):
                inputs, layers = _through(steps, inputs), layers[2 * len(steps) :]
            else:
                inputs = layers.pop(0)(inputs)
        return inputs


def fuse_(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Sequential:
            module.__class__ = Fused

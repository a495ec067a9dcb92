"""Running users' networks without changing them, or the caller's random state."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from threading import RLock
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torch_ope.errors import InputError, summary
from torch_ope.linear.kernels import Fused, is_bare, quick_layers
from torch_ope.observations import Observations, current, each, nested, parts
from torch_ope.pairing import in_turn
from torch_ope.threads import on_idle_cores


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device; with no name, CUDA where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    usable = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if {"cuda": "cuda:0"}.get(str(name), str(name)) not in usable:
        raise InputError("--device", f"'{name}' is not available", f"Choose from {', '.join(usable)}")
    return torch.device(name)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device`, and put them back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        current = torch.cuda.current_device()
        generators.append(torch.cuda.default_generators[current if device.index is None else device.index])
    with in_turn():
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(int(seed))
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextmanager
def _whole_float32() -> Iterator[None]:
    """torch has an older setting for all devices and a newer one for each. It objects if they disagree."""
    backends = [cast(Any, device).matmul for device in (torch.backends.cuda, torch.backends.mkldnn)]
    # cuDNN has TF32 on by default.
    backends += [cast(Any, torch.backends.cudnn).conv, cast(Any, torch.backends.cudnn).rnn]
    own, shared = [backend.fp32_precision for backend in backends], "highest"
    with suppress(RuntimeError):
        shared = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    for backend in backends:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(shared)
        for backend, precision in zip(backends, own, strict=True):
            backend.fp32_precision = precision


def _keep_freed_memory() -> None:
    """glibc hands back what a step frees, and the next step faults it in again, until a large block is freed.

    See `M_MMAP_THRESHOLD` in mallopt(3). This is the largest block that counts, and it is never touched.
    """
    np.empty(2**25 - 2**16, np.uint8)


@contextmanager
def usual_precision() -> Iterator[None]:
    """torch's defaults, whatever the caller has set for its own training. Lower precision biases a fit."""
    _keep_freed_memory()
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            _whole_float32(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            on_idle_cores(),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)


@contextmanager
def unnoticed() -> Iterator[None]:
    """Put back every global random state afterwards. A user's environment or network may draw on any."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@cache
def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def mixed_precision(device: torch.device, wanted: bool = True) -> torch.autocast:
    """Matrix products in bfloat16, where the hardware has it. A cache could outlive a step's weights."""
    return torch.autocast(device.type, torch.bfloat16, wanted and _has_bfloat16(device), cache_enabled=False)


class _Detaching(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def copy_of(network: nn.Module) -> nn.Module:
    """Also of one that keeps a result of its last forward pass, which `deepcopy` alone refuses."""
    with _Detaching():
        return copy.deepcopy(network)


_LOCKS = WeakKeyDictionary[nn.Module, RLock]()


class Frozen:
    """Calls a network in eval mode, with the inputs moved to the device and precision of its weights.

    An `input_dtype` attribute overrides that precision. `method` is called in place of the network, where
    given. A failure inside becomes an `InputError` that names `source`. Gradients need `gradients` set.
    A function with no weights gets its inputs on `default_device`, or else where they are.
    """

    def __init__(
        self,
        network: Callable[..., Any],
        source: str,
        method: Callable[..., Any] | None = None,
        default_device: torch.device | None = None,
    ) -> None:
        bare = type(network) is nn.Sequential and is_bare(network)
        self._function = method or (partial(Fused.forward, cast(Fused, network)) if bare else network)
        self._source = source
        self.gradients = False
        self._sees_history = getattr(network, "sees_history", False)
        owner = getattr(network, "__self__", network)
        self._module = module = owner if isinstance(owner, nn.Module) else nn.Module()
        self._training = [part for part in module.modules() if part.training]
        weight = next(
            (t for t in chain(module.parameters(), module.buffers()) if t.is_floating_point()), None
        )
        self._device = default_device if weight is None else weight.device
        self._dtype = getattr(network, "input_dtype", torch.float32 if weight is None else weight.dtype)

    @property
    def lock(self) -> RLock:
        """One thread at a time runs a network, since a hook on its layers would fire for all."""
        return _LOCKS.setdefault(self._module, RLock())

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)

    def __call__(self, *inputs: Observations) -> Any:
        if not self._sees_history:
            inputs = tuple(map(current, inputs))
        moved = [each(self._moved, batch) for batch in inputs]
        gradients = self.gradients and torch.is_grad_enabled()
        for part in self._training:
            part.training = False
        try:
            with self.lock, torch.set_grad_enabled(gradients), quick_layers(parts(moved[0])[0]):
                return self._function(*map(nested, moved))
        except InputError:
            raise
        except (AssertionError, RuntimeError, TypeError, LookupError, ValueError, AttributeError) as error:
            given = " and ".join(f"{x.dtype} {list(x.shape)}" for batch in moved for x in parts(batch))
            cause = f"failed on a batch of {given} ({summary(error)})"
            raise InputError(self._source, cause, "Check that it was made for this environment") from error
        finally:
            for part in self._training:
                part.training = True

"""A stand-in for a CUDA device, which computes on the CPU.

It marks the memory of each tensor that would be on the GPU. It refuses operations that mix those with others,
as CUDA does, and counts operations, copies to the device, and waits for it.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from torch_ope.policies import target
from torch_ope.training import stepping

GPU = torch.device("cuda", 0)
_READS = {
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "__format__",
    "__repr__",
    "equal",
}
# Their outputs' sizes or their errors depend on the values, so the host waits for them.
_WAITS = {"nonzero", "unique", "bincount", "masked_select", "linalg_eigh", "linalg_cholesky", "linalg_solve"}
_MAKERS = {"tensor", "as_tensor", "new_tensor"}
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as", "_parse_to"}


def _memory(tensor):
    with torch._C.DisableTorchFunction():
        tensor = torch.func.debug_unwrap(tensor)
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _on_gpu(tensor):
    return not tensor.is_mkldnn and getattr(_memory(tensor), "on_gpu", False)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _marked(value):
    for tensor in _tensors(value):
        _memory(tensor).on_gpu = True
    return value


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts, self.shapes = Counter(), None

    def _moved(self, tensor, device, source):
        """`tensor` on `device`. It was made from something that was on the GPU if `source`."""
        if device is None or (wanted := torch.device(device).type == "cuda") == source:
            return _marked(tensor) if source else tensor
        self.counts["uploads" if wanted else "waits"] += 1
        return _marked(tensor.clone()) if wanted else tensor.clone()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        given = _tensors((args, kwargs))
        there = [tensor for tensor in given if _on_gpu(tensor)]
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False} if there else {}
            return answers.get(func.__self__.__name__) if func.__self__.__name__ in answers else func(*args)
        if name in ("to", "cpu", "cuda"):
            device, dtype = name, None
            if name == "to":
                options = {key: kwargs[key] for key in ("device", "dtype") if key in kwargs}
                device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **options)
                device = GPU if given[1:] and _on_gpu(given[1]) else device
            kept = {key: kwargs[key] for key in ("copy", "memory_format") if key in kwargs}
            return self._moved(args[0].to(dtype=dtype, **kept), device, _on_gpu(args[0]))
        if name == "pin_memory":
            return args[0]
        if name in ("numpy", "__array__") and there:
            if not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy")
            self.counts["waits"] += 1
        if name in _MAKERS:
            device = kwargs.pop("device", None) or (GPU if name == "new_tensor" and there else None)
            return self._moved(func(*args, **kwargs), device, bool(there) and name != "new_tensor")
        if (device := kwargs.get("device")) is not None and name != "_parse_to":
            made = func(*args, **kwargs | {"device": "cpu"})
            return _marked(made) if torch.device(device).type == "cuda" else made
        if not there:
            return func(*args, **kwargs)

        here = [tensor for tensor in given if tensor.ndim and tensor.numel() and not _on_gpu(tensor)]
        indexes = name in ("__getitem__", "__setitem__")
        if here and name not in _MAY_MIX and not (indexes and _on_gpu(args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        masked = indexes and any(index.dtype == torch.bool for index in _tensors(args[1]))
        self.counts.update(operations=1, uploads=bool(here), waits=masked or name in _READS | _WAITS)
        if self.shapes is not None:
            self.shapes.append((name, [tensor.shape for tensor in given]))
        result = func(*args, **kwargs)
        return result if name in _MAY_MIX and not _on_gpu(given[0]) else _marked(result)

    def recorded(self, work):
        """As a CUDA graph: each replay must run the same operations on the same shapes, with no transfer."""
        first = []

        def replay():
            self.shapes, before = [], self.transfers
            outputs = work()
            shapes, self.shapes = self.shapes, None
            first.append(shapes)
            assert self.transfers == before and shapes == first[0]
            self.counts["replays"] += 1
            return outputs

        return replay

    @property
    def transfers(self):
        return self.counts["uploads"] + self.counts["waits"]


@contextmanager
def stand_in():
    """Inside, torch has one CUDA device."""
    mode = StandIn()
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "mem_get_info": (2**32, 2**32)}
    answers |= {"get_device_capability": (7, 0), "synchronize": None, "Stream": None, "stream": nullcontext()}
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer: answer))
        # Random numbers for the stand-in are drawn on the CPU, so this one is only seeded.
        stack.enter_context(mock.patch.object(torch.cuda, "default_generators", (torch.Generator(),)))
        stack.enter_context(mock.patch.object(stepping, "recorded", mode.recorded))
        stack.callback(target._bounds.cache_clear)
        target._bounds.cache_clear()
        yield stack.enter_context(mode)

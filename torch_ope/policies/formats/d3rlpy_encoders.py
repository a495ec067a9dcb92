"""d3rlpy's vector and pixel encoders, rebuilt from their weights."""

from typing import Any

from torch import Tensor, nn

from torch_ope.policies.formats.networks import layer

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "tanh": nn.Tanh, "swish": nn.SiLU, "none": nn.Identity}
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))


class Unsupported(Exception):
    """Names the part of the config that cannot be rebuilt."""


def _activation(name: str) -> nn.Module:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name}")
    return _ACTIVATIONS[name]()


def _norm(kind: Any, weights: dict[str, Tensor], name: str) -> nn.Module:
    made: nn.Module = kind(len(weights[f"{name}.weight"]))
    made.load_state_dict({key: weights[f"{name}.{key}"] for key in made.state_dict()})
    return made


def _blocks(
    weights: dict[str, Tensor], prefix: str, params: dict[str, Any], strides: list[int]
) -> nn.Sequential:
    """Each layer with what follows it, numbered as in d3rlpy. `strides` make them convolutions."""
    count = sum(name.startswith(f"{prefix}.") and weight.ndim > 1 for name, weight in weights.items())
    blocks = nn.Sequential()
    for number in range(count):
        blocks.append(layer(weights, f"{prefix}.{len(blocks)}", *strides[number : number + 1]))
        if strides or number < count - 1:
            blocks.append(_activation(params["activation"]))
        elif not params.get("exclude_last_activation"):
            blocks.append(_activation(params.get("last_activation") or params["activation"]))
        for option, kind in (
            ("batch", nn.BatchNorm2d if strides else nn.BatchNorm1d),
            ("layer", nn.LayerNorm),
        ):
            if params.get(f"use_{option}_norm"):
                blocks.append(_norm(kind, weights, f"{prefix}.{len(blocks)}"))
        if params.get("dropout_rate") is not None:
            blocks.append(nn.Identity())
    return blocks


def _early_encoder(weights: dict[str, Tensor], prefix: str, params: dict[str, Any]) -> nn.Sequential:
    """An encoder from before release 2.1, which kept a list of each kind of layer."""
    if f"{prefix}._convs.0.weight" in weights:
        filters = enumerate(params.get("filters") or _NATURE)
        names = [*((f"_convs.{i}", f"_conv_bns.{i}", each[2]) for i, each in filters), ("_fc", "_fc_bn", 1)]
    else:
        count = sum(name.startswith(f"{prefix}._fcs.") for name in weights) // 2
        names = [(f"_fcs.{i}", f"_bns.{i}", 1) for i in range(count)]
    blocks = nn.Sequential()
    for name, norm, stride in names:
        blocks.extend([nn.Flatten()] * (name == "_fc")).append(layer(weights, f"{prefix}.{name}", stride))
        if name != names[-1][0] or not params.get("exclude_last_activation"):
            blocks.append(_activation(params["activation"]))
        if params.get("use_batch_norm"):
            kind = nn.BatchNorm2d if "conv" in name else nn.BatchNorm1d
            blocks.append(_norm(kind, weights, f"{prefix}.{norm}"))
    # Those releases ran a vector encoder's last batch norm twice.
    return blocks.append(blocks[-1]) if params.get("use_batch_norm") and name != "_fc" else blocks


def encoder(weights: dict[str, Tensor], prefix: str, factory: dict[str, Any]) -> nn.Sequential:
    """The encoder that `factory` describes, holding the weights whose names begin with `prefix`."""
    params, prefix = factory["params"], f"{prefix}_encoder"
    if factory["type"] not in ("default", "vector", "pixel") or params.get("use_dense"):
        raise Unsupported(f"the encoder {'dense' if params.get('use_dense') else factory['type']}")
    if f"{prefix}._fcs.0.weight" in weights or f"{prefix}._convs.0.weight" in weights:
        return _early_encoder(weights, prefix, params)
    if f"{prefix}._layers.0.weight" in weights:
        return _blocks(weights, f"{prefix}._layers", params, [])
    convolutions = _blocks(
        weights, f"{prefix}._cnn_layers", params, [f[2] for f in params.get("filters", _NATURE)]
    )
    return convolutions.append(nn.Flatten()).extend(_blocks(weights, f"{prefix}._last_layers", params, []))


def head(weights: dict[str, Tensor], prefix: str, factory: dict[str, Any]) -> nn.Sequential:
    """That encoder, followed by its one linear layer of outputs."""
    return encoder(weights, prefix, factory).append(layer(weights, f"{prefix}_fc"))

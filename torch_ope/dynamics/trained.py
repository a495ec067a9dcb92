"""A trained transition model as plain data."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from torch_ope.dynamics.ensemble import EnsembleShape
from torch_ope.dynamics.model import TransitionModel
from torch_ope.modules import seeded
from torch_ope.spaces import Spaces


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """`steps` is how long the snapshot that was kept had trained, where that is known."""

    shape: EnsembleShape
    weights: dict[str, Tensor] = field(repr=False)
    steps: int | None = None

    @property
    def noisiness(self) -> float:
        """From 0, where it predicts held-out steps exactly, to 1, where every outcome counts as noisy."""
        return self.weights["noise_share"].mean().item()

    def network(self, spaces: Spaces, device: torch.device) -> TransitionModel:
        model = TransitionModel(spaces, self.shape)
        model.load_state_dict(self.weights)
        return model.to(device).eval()

    @classmethod
    def of_format_2(cls, spaces: Spaces, shape: EnsembleShape, old: dict[str, Tensor]) -> TrainedModel:
        """That format has no potential, so it gets a new one, which is 0."""
        with seeded(0, torch.device("cpu")):
            new = TransitionModel(spaces, shape).state_dict()
        return cls(shape, {name: new[name] for name in new if name.startswith("potential.")} | old)

    @classmethod
    def of_format_1(cls, spaces: Spaces, widths: tuple[int, ...], old: dict[str, Tensor]) -> TrainedModel:
        """From that format's single MLP, whose states were kept within their range."""
        shape = EnsembleShape(1, widths, residual=False)
        with torch.random.fork_rng([]):
            new = TransitionModel(spaces, shape).state_dict()
        layers = {"trunk.first": "first", "head": "head"}
        layers |= {f"trunk.rest.{2 * block + 1}": f"blocks.{block}" for block in range(len(widths) - 1)}
        for before, now in layers.items():
            new[f"network.{now}.weight"] = old[f"{before}.weight"][None]
            new[f"network.{now}.bias"] = old[f"{before}.bias"]
        kept = {name: weight for name, weight in old.items() if name in new}
        return cls(shape, new | kept | {"walls": old["state_range"].clone()})

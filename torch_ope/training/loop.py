"""The training loop. It keeps the snapshot that does best on held-out episodes, and can resume."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import safetensors.torch
import torch
from torch import Tensor, nn

from torch_ope import ranks
from torch_ope.modules import seeded
from torch_ope.progress import Advance
from torch_ope.store import Saved, Store
from torch_ope.training.optimizer import WhitenedAdam
from torch_ope.training.stepping import Named, Stepper, can_record

Record = Callable[[int, dict[str, float]], None]
"""Is told of named figures at a training step."""

STEPS_A_ROUND = 4
# Shares of the rounds. A small log is overfitted early, so they are densest there.
SNAPSHOTS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1)
_REPORTS = 48
_WARM_UP_ROUNDS = 5
_COOL_DOWN = 0.5


class Learner(nn.Module):
    """A `network`, with whatever else its training needs. If `replayable`, its `loss` suits a CUDA graph."""

    network: nn.Module
    device: torch.device
    replayable: bool
    decay = 0.0

    def rates(self) -> dict[nn.Parameter, float]:
        raise NotImplementedError

    def seeded(self, seed: int) -> AbstractContextManager[object]:
        """Inside, its random numbers follow from the `seed`."""
        return seeded(seed, self.device)

    def round(self) -> Iterator[Named]:
        """The inputs of each of `STEPS_A_ROUND` steps."""
        raise NotImplementedError

    def loss(self, inputs: Named) -> tuple[Tensor, Named]:
        """A step's loss, and its named terms."""
        raise NotImplementedError

    def probe(self) -> tuple[Tensor, dict[str, float]]:
        """Evidence from held-out rows for `choose`, and figures to report."""
        raise NotImplementedError

    def has_settled(self, evidence: Tensor) -> bool:
        """Whether more training would gain little, from the latest probe's evidence."""
        return False

    @staticmethod
    def choose(evidence: Tensor) -> int:
        """The best snapshot, from the stacked evidence of all."""
        raise NotImplementedError


def copied(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """The module's state on the host, with no memory shared, as safetensors needs."""
    state = module.state_dict(prefix=prefix)
    return {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in state.items()}


def under(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def from_first_rank(own: Saved) -> Saved:
    """Only the first rank saves its work, and ranks on unlike hardware round differently."""
    fields = json.loads(ranks.from_first(json.dumps(own.fields).encode()))
    return Saved(fields, safetensors.torch.load(ranks.from_first(safetensors.torch.save(own.tensors))))


def run_loop(
    learner: Learner,
    rounds: int,
    whiten: bool,
    seed: int,
    store: Store,
    key: str,
    record: Record,
    advance: Advance,
) -> int:
    """Train, leave the best snapshot in `learner.network`, and return the number of steps that it had.

    Each round seeds itself, so a run that resumes from `key` in the `store` ends as an unbroken one does.
    """
    optimizer = WhitenedAdam(learner.rates(), learner.decay, whiten)
    state = nn.ModuleDict({"learner": learner, "optimizer": optimizer})
    stops, planned = sorted({math.ceil(share * rounds) for share in SNAPSHOTS}), rounds
    (done, rounds, history), kept = from_first_rank(
        store.get(key) or Saved([0, rounds, []], copied(state, "state."))
    )
    state.load_state_dict(under(kept, "state."))
    for entry in history:
        record(*entry)
    advance(done)

    replay = learner.replayable and can_record(learner.device) and ranks.count() == 1
    stepper = Stepper(learner.loss, optimizer, replay)
    terms: dict[str, list[Tensor]] = defaultdict(list)
    for number in range(done + 1, planned + 1):
        if number > rounds:
            break
        pace = min(1, number / _WARM_UP_ROUNDS, (1 - (number - 1) / rounds) / _COOL_DOWN)
        with learner.seeded(seed * 1_000_003 + number):
            for count, inputs in enumerate(learner.round(), (number - 1) * STEPS_A_ROUND + 1):
                for name, term in stepper(inputs, count, pace).items():
                    terms[f"loss/{name}"].append(term)
        if number in stops or number % math.ceil(planned / _REPORTS) == 0:
            figures = {name: torch.stack(terms.pop(name)).mean().item() for name in list(terms)}
            if number in stops:
                with torch.no_grad(), learner.seeded(seed):
                    evidence, probed = learner.probe()
                figures |= probed
                kept |= {f"evidence.{number}": evidence.cpu()} | copied(
                    learner.network, f"snapshot.{number}."
                )
                if ranks.largest(learner.has_settled(evidence)):
                    # The first snapshot that leaves room for a cool-down becomes the last.
                    rounds = min(
                        [
                            rounds,
                            *(
                                stop
                                for stop in stops
                                if stop > number and stop * (1 - _COOL_DOWN) >= number - 1
                            ),
                        ]
                    )
            history.append((number * STEPS_A_ROUND, figures))
            record(*history[-1])
            if number in stops:
                store.put(key, Saved([number, rounds, history], kept | copied(state, "state.")))
        advance(1)

    advance(planned - rounds)
    best = stops[learner.choose(torch.stack([kept[f"evidence.{stop}"] for stop in stops if stop <= rounds]))]
    learner.network.load_state_dict(under(kept, f"snapshot.{best}."))
    return best * STEPS_A_ROUND

"""Losses and running estimates in TensorBoard, as training goes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from torch_ope.files import locked, writing
from torch_ope.training.loop import Record

_SUFFIX = ".torch_ope_training"


@contextmanager
def training_curves(folder: Path | None) -> Iterator[Record]:
    """Write to `folder/training`. The first figures replace those of an earlier or interrupted training."""
    writers: list[SummaryWriter] = []
    with ExitStack() as stack:

        def record(step: int, figures: dict[str, float]) -> None:
            if folder is None:
                return
            with writing(place := folder / "training"):
                if not writers:
                    with locked(place):
                        for stale in place.glob(f"events.out.tfevents.*{_SUFFIX}"):
                            stale.unlink()
                        writers.append(
                            stack.enter_context(SummaryWriter(str(place), filename_suffix=_SUFFIX))
                        )
                for tag, value in figures.items():
                    writers[0].add_scalar(tag, value, step)
                writers[0].flush()

        yield record

"""Estimates from inside Stable-Baselines3's `learn`."""

import warnings
from dataclasses import KW_ONLY, dataclass, replace
from os import PathLike

from gymnasium.spaces import Box
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from torch.utils.tensorboard import SummaryWriter

from torch_ope.data.sources import LogLike
from torch_ope.errors import InputError
from torch_ope.jobs.arguments import FeatureChoice
from torch_ope.jobs.monitor import Monitor
from torch_ope.options.jobs import EvaluateOptions
from torch_ope.options.signatures import method_takes
from torch_ope.options.validation import check_number
from torch_ope.results import Results


@dataclass(frozen=True)
class CallbackArguments(EvaluateOptions, FeatureChoice):
    """Those of `EstimateCallback`.

    Args:
        data: A log, such as the agent's own replay buffer. Each estimate uses the rows that it holds then.
        every: The number of steps between estimates.
        writer: A `SummaryWriter`, or a folder for one, in place of the run's own.
        frame_stack: The number of observations that the agent sees at once.
        time_feature: The time limit T of an agent that sees 1 - t/T after its observation.
    """

    data: LogLike
    every: int = 10_000
    _: KW_ONLY
    writer: SummaryWriter | str | PathLike[str] | None = None
    frame_stack: int | None = None
    time_feature: int | None = None


class EstimateCallback(BaseCallback):
    """Logs an estimate to the run's own TensorBoard after every `every` steps, and at the end."""

    @method_takes(CallbackArguments)
    def __init__(self, given: CallbackArguments) -> None:
        super().__init__()
        check_number("every", given.every, 1, whole=True)
        self._wrappers = {"frame_stack": given.frame_stack, "time_feature": given.time_feature}
        self._given, self._last = given, 0
        self._monitor = self._new_monitor(given.writer)
        self._own_writer = self._monitor.writer

    def _new_monitor(self, writer: SummaryWriter | str | PathLike[str] | None) -> Monitor:
        given = self._given
        return Monitor(given.data, writer, features=given.features, **vars(given.only(EvaluateOptions)))

    @property
    def results(self) -> Results:
        return self._monitor.results

    def _on_training_start(self) -> None:
        own_buffer = self._given.data is getattr(self.model, "replay_buffer", None)
        if own_buffer and isinstance(self.model.action_space, Box) and self._given.actions == "auto":
            # The agent stores its actions in [-1, 1], which the rows alone may not show.
            self._given = replace(self._given, actions="scaled")
            self._monitor = self._new_monitor(None)
        writers = [
            each.writer for each in self.logger.output_formats if isinstance(each, TensorBoardOutputFormat)
        ]
        self._monitor.writer = self._own_writer or next(iter(writers), None)
        self._last = self.model.num_timesteps
        self._monitor.check({"policy": self.model, **self._wrappers})

    def _evaluate(self) -> None:
        self._last = step = self.model.num_timesteps
        try:
            found = self._monitor.evaluate({"policy": self.model, **self._wrappers}, step)
        except InputError as error:
            # An exception would throw away the training so far.
            warnings.warn(f"No estimate at step {step}: {error}", stacklevel=2)
            return
        if found is None:
            return
        self.logger.record("ope/trust", found.trust, exclude="tensorboard")
        if found.value is not None and found.interval is not None:
            for tag, value in zip(("value", "lower", "upper"), (found.value, *found.interval), strict=True):
                self.logger.record(f"ope/{tag}", value, exclude="tensorboard")

    def _on_rollout_start(self) -> None:
        # Here the agent has just learned from all its steps so far.
        if self.model.num_timesteps // self._given.every > self._last // self._given.every:
            self._evaluate()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        if self.model.num_timesteps > self._last:
            self._evaluate()

"""What users can set for one policy."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_ope.limits import MOST_FRAMES
from torch_ope.options.validation import check_choice, check_flag, check_number


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    """A checkpoint or a run, and how it acts.

    Args:
        path: A checkpoint file, or a folder of them.
        name: The name in the results; for a folder, a prefix.
        step: The training step, in place of the checkpoint's own.
        stochastic: Sample from the policy, instead of taking its deterministic action.
        epsilon: The probability of a uniformly random action.
        action_noise: The standard deviation, in half-ranges, of Gaussian noise added before clipping.
        normalizer: A VecNormalize file to use, or "none" to use none. By default it is found.
        env: The environment that the policy is meant for, in place of the one its folder names.
        factory: module:name of what builds the network for a state dict, or an agent's custom extractor.
        allow_code: Load formats that can run code.
        frame_stack: The number of observations that the agent sees at once.
        time_feature: The time limit T of an agent that sees 1 - t/T after its observation.
        stack_axis: Where the agent takes a stack of frames that the log has on its first axis: first or last.
        action_units: Whether continuous actions are scaled to [-1, 1], or as-is in the environment's units.
        wrapped: The log was recorded through the agent's RL Zoo wrappers, so none is applied again.
        inputs: What a function takes in place of tensors: frame for a pandas data frame, or numpy.
        column: The column of the log's table that holds the policy's actions, in place of a path.
    """

    path: str | None = None
    name: str | None = None
    step: int | None = None
    stochastic: bool | None = None
    epsilon: float | None = None
    action_noise: float | None = None
    normalizer: str | None = None
    env: str | None = None
    factory: Any = None
    allow_code: bool | None = None
    frame_stack: int | None = None
    time_feature: int | None = None
    wrapped: bool | None = None
    stack_axis: str | None = None
    action_units: str | None = None
    inputs: str | None = None
    column: str | None = None

    def __post_init__(self) -> None:
        for name in ("step", "epsilon", "action_noise", "frame_stack", "time_feature"):
            # YAML leaves "0.5" and 1e-3 as text.
            with suppress(ValueError):
                if isinstance(text := getattr(self, name), str):
                    object.__setattr__(self, name, int(text) if text.isdecimal() else float(text))
        if self.stack_axis is not None:
            check_choice("stack_axis", self.stack_axis, ("first", "last"))
        if self.action_units is not None:
            check_choice("action_units", self.action_units, ("scaled", "as-is"))
        if self.inputs is not None:
            check_choice("inputs", self.inputs, ("frame", "numpy"))
        check_number("step", self.step, 0, whole=True)
        check_number("epsilon", self.epsilon, 0, 1)
        check_number("action_noise", self.action_noise, 0)
        check_number("frame_stack", self.frame_stack, 1, MOST_FRAMES, whole=True)
        check_number("time_feature", self.time_feature, 1, whole=True)
        for name in ("stochastic", "allow_code", "wrapped"):
            check_flag(name, getattr(self, name))

    @property
    def normalizer_file(self) -> Path | None:
        """The normaliser that the user named, if it is a file."""
        name = str(self.normalizer or "none")
        return None if name.lower() == "none" else Path(name).expanduser()

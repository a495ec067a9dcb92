"""What `EstimateCallback` adds to a SAC run on Pendulum, and how far its curve is from the true one.

The log is the agent's own replay buffer, which wraps around. Seconds are CPU time.
"""

import argparse
import time

import numpy as np
from metrics import errors, show
from stable_baselines3 import SAC
from torch import nn

import torch_ope
from torch_ope.modules import copy_of

ENV = "Pendulum-v1"


class Measured(torch_ope.EstimateCallback):
    """Notes each estimate's seconds, and keeps the policy as it was then."""

    seconds: list[float]
    policies: list[nn.Module]

    def _init_callback(self) -> None:
        self.seconds, self.policies = [], []

    def _evaluate(self) -> None:
        began = time.process_time()
        super()._evaluate()
        self.seconds.append(time.process_time() - began)
        self.policies.append(copy_of(self.model.policy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15_000)
    parser.add_argument("--every", type=int, default=3000)
    parser.add_argument("--effort", default="default")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    model = SAC("MlpPolicy", ENV, buffer_size=10_000, seed=arguments.seed, device="cpu")
    callback = Measured(model.replay_buffer, arguments.every, effort=arguments.effort, device="cpu")
    began = time.process_time()
    model.learn(arguments.steps, callback)
    training = time.process_time() - began - sum(callback.seconds)

    rolled = torch_ope.evaluate(
        model.replay_buffer, callback.policies, features="observations", env=ENV, rollouts=200
    )
    truths = [policy.truth.value for policy in rolled if policy.truth]
    show("step", ["estimate", "lower", "upper", "true", "trust", "seconds"])
    for policy, truth, seconds in zip(callback.results, truths, callback.seconds, strict=True):
        estimate = (policy.value or 0.0, *policy.interval) if policy.interval else 3 * (np.nan,)
        show(str(policy.step), [*estimate, truth, policy.trust, seconds])
    show("error over the spread", [errors([policy.value for policy in callback.results], truths).mean()])
    show("training, added seconds", [training, sum(callback.seconds)])


if __name__ == "__main__":
    main()

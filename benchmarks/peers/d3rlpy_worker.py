"""Fits d3rlpy's FQE to log.npz in the working folder, and prints the value and the seconds."""

import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import torch

gamma, steps, threads = float(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(threads)
d3rlpy.seed(0)
arrays = dict(np.load("log.npz"))
starts, start_actions = arrays.pop("starts"), arrays.pop("start_actions")
policy_actions = torch.as_tensor(arrays.pop("policy_actions"))
rows = {observation.tobytes(): row for row, observation in enumerate(arrays["observations"])}


def policy(observations: torch.Tensor) -> torch.Tensor:
    """Looked up by observation. After a termination d3rlpy asks about zeros, and ignores the answer."""
    return policy_actions[[rows.get(observation.tobytes(), 0) for observation in observations.numpy()]]


estimator = d3rlpy.ope.FQE if arrays["actions"].dtype.kind == "f" else d3rlpy.ope.DiscreteFQE
algorithm = SimpleNamespace(impl=SimpleNamespace(predict_best_action=policy))
fqe = estimator(algo=algorithm, config=d3rlpy.ope.FQEConfig(gamma=gamma))
dataset = d3rlpy.dataset.MDPDataset(**arrays)

began = time.perf_counter()
fqe.fit(dataset, steps, steps, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
value = fqe.predict_value(starts, start_actions).mean()
print(value, time.perf_counter() - began)

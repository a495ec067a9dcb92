"""Coverage of the interval and of the bounds on random linear MDPs, where the features are complete."""

import argparse
from typing import Any

import numpy as np
import torch
from linear_mdps import SCENARIOS, Scenario
from metrics import show
from torch import Tensor
from torch.distributions import Categorical

import torch_ope
from torch_ope.linear.theory.mdp import LinearMdp, Steps

COLUMNS = ("interval", "bound", "paper/tight", "least ratio", "ok")
_LOGS_AN_MDP = 50


def _trial(scenario: Scenario, mdp: LinearMdp, target: Tensor, steps: Steps, **options: Any) -> list[float]:
    """Whether the interval and the tight bound hold, the paper's bound over that, and whether it is `ok`."""
    options["features"] = options["features"] or (lambda states, actions: mdp.features[states, actions])
    log = scenario.log(mdp, steps)
    (result,) = torch_ope.evaluate(
        log, lambda states: Categorical(target[states]), stochastic=True, **options
    )
    truth = mdp.value(target, horizon=options["horizon"], gamma=options["gamma"])
    interval, bound = result.interval, result.bound
    if interval is None or bound is None or bound.tight is None:
        return [np.nan, np.nan, np.nan, False]
    covered = interval[0] <= truth <= interval[1], abs(bound.center - truth) <= bound.tight
    return [*covered, bound.paper / bound.tight, result.trust == "ok"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--logs", type=int, default=1000, help="independent logs for each row of the table")
    parser.add_argument("--rows", type=int, default=4000)
    parser.add_argument("--horizon", type=int, help="in place of gamma 0.9")
    parser.add_argument("--features", choices=["onehot"], help="in place of the MDP's own")
    parser.add_argument("--bootstrap", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    options = {name: getattr(arguments, name) for name in ("horizon", "features", "bootstrap")}
    options["gamma"] = None if arguments.horizon else 0.9
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)

    show("scenario", COLUMNS)
    for scenario in SCENARIOS:
        trials: list[list[float]] = []
        while len(trials) < arguments.logs:
            mdp, target, logs = scenario.draw(min(_LOGS_AN_MDP, arguments.logs - len(trials)), arguments.rows)
            trials += [_trial(scenario, mdp, target, steps, **options) for steps in logs]
        interval, bound, ratios, ok = np.array(trials, float).T
        figures = np.nanmean(interval), np.nanmean(bound), np.nanmedian(ratios), np.nanmin(ratios), ok.mean()
        show(scenario.name, map(float, figures))


if __name__ == "__main__":
    main()

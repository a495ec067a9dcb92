"""What the log lacks for a policy, as far as its single steps show."""

import torch

from torch_ope.modules import seeded
from torch_ope.observations import Array, thinned, to_tensors
from torch_ope.rows.neighbours import ASTRAY, EARLY_STEPS, QUERIES, Coverage, Pairs
from torch_ope.uncertainty.fit_statistics import FitStatistics

_USUAL_STRAY = 0.01
# An action is far from the log's if it is beyond their range by this share of that range.
_FAR = 0.25


def one_step_coverage(statistics: FitStatistics) -> Coverage:
    """From the policy's actions at the start states, and after the validation rows.

    It misses a slow drift.
    """
    rows = statistics.problem.rows
    log, neighbours = rows.log, rows.neighbours

    def pairs(states: Array) -> Pairs:
        observations = to_tensors(states, rows.device)
        return observations, rows.targets[statistics.policy].sample(observations, rows.actions.space)

    weights = statistics.validation_weights * rows.tensor(~log.terminated[neighbours.validation])
    with seeded(rows.actions.seed, rows.device):
        first = later = pairs(thinned(log.starts, QUERIES))
        if weights.sum() > 0:
            typical = torch.multinomial(weights, QUERIES, replacement=True).cpu().numpy()
            later = pairs(log.next_observations[neighbours.validation[typical]])
    episodes = torch.arange(len(first[1]), device=rows.device)
    found = neighbours.coverage(later, first, episodes, torch.ones(len(episodes), device=rows.device))
    # Each later step is taken for another chance to stray.
    chance = max((neighbours.remoteness(*later) > ASTRAY).float().mean().item() - _USUAL_STRAY, 0)
    chances = min(statistics.steps, EARLY_STEPS) - 1
    return found._replace(stray_episodes=1 - (1 - found.stray_episodes) * (1 - chance) ** chances)


def unlogged_actions(statistics: FitStatistics) -> tuple[float, str]:
    """The share of logged states where its continuous action is far beyond the log's, and what the log lacks.

    Fixed features may extrapolate exactly, for as long as χ² leaves the log worth a row. A trained network
    learns to ignore what the log never varies, which hides it from χ².
    """
    rows, actions = statistics.problem.rows, statistics.problem.rows.log.actions
    if actions.dtype.kind != "f":
        worst = int((statistics.visits.abs() * (statistics.counts == 0)).argmax())
        return 0.0, "some of its actions in the states that it reaches" if rows.tabular else f"action {worst}"
    if not (rows.trained or statistics.fitted.weighting.imagined) and statistics.chi2 < len(actions):
        return 0.0, ""
    low, high = (end.flatten().to(rows.device) for end in torch.as_tensor(actions).aminmax(dim=0))
    margin = _FAR * (high - low) + 1e-5 * high.abs()
    taken = rows.actions.sampled[statistics.policy][0].reshape(-1, len(low))
    beyond = (taken < low - margin) | (taken > high + margin)
    if not beyond.any():
        return 0.0, ""
    worst = int(beyond.sum(0).argmax())
    return beyond.any(
        1
    ).float().mean().item(), f"action[{worst}] near {taken[beyond[:, worst], worst].median():.3g}"

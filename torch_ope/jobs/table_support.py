"""What decides `features="auto"`: above all, whether an exact table can value the policies."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete

from torch_ope.data.transitions import Transitions
from torch_ope.features.one_hot import logged_pairs
from torch_ope.linear.horizon import Horizon
from torch_ope.observations import flat, to_tensors
from torch_ope.policies.target import Target
from torch_ope.spaces import Spaces

# Up to this many logged pairs, an exact table is quicker than training.
_LARGEST_TABLE = 4096
_QUICK_TABLE, _MANY_ACTIONS = 1024, 3
# Beyond this many unlogged pairs an episode, a table's estimate is unsupported.
_MOST_UNLOGGED_VISITS = 0.05
_LONGEST_WALK = 1000
_MOST_ADDED = 512


def is_small_table(log: Transitions, spaces: Spaces) -> bool:
    pairs = logged_pairs(log, spaces, torch.device("cpu"))
    return pairs is not None and len(pairs) <= _LARGEST_TABLE


def has_many_actions_a_state(log: Transitions, spaces: Spaces) -> bool:
    """Whether a table of states would be far smaller than one of pairs, where states are mere labels."""
    if not isinstance(spaces.observation, Discrete) or not isinstance(spaces.action, Discrete):
        return False
    pairs = logged_pairs(log, spaces, torch.device("cpu"))
    if pairs is None or len(pairs) <= _QUICK_TABLE:
        return False
    return len((pairs // int(spaces.action.n)).unique()) <= min(len(pairs) / _MANY_ACTIONS, _LARGEST_TABLE)


def learned_features(log: Transitions, spaces: Spaces) -> str:
    """In a log of decisions the observations stand beside the network, which noisy rewards leave rough."""
    seen, action = spaces.observation, spaces.action
    narrow = (
        isinstance(seen, Box) and isinstance(action, Discrete) and seen.low.size * action.n <= _MOST_ADDED
    )
    return "learned+observations" if narrow and log.is_of_decisions else "learned"


def table_covers(
    log: Transitions, spaces: Spaces, targets: list[Target], span: Horizon, device: torch.device
) -> bool:
    """Whether each policy, walked through the log's empirical model, keeps to the logged pairs."""
    going = ~log.terminated
    columns = np.asarray(log.observations), np.asarray(log.next_observations)[going], np.asarray(log.starts)
    states = np.concatenate(columns)
    rows = np.ascontiguousarray(flat(to_tensors(states, torch.device("cpu"))))
    keys = rows.view(f"V{rows[0].nbytes}")[:, 0]
    _, first, numbers = np.unique(keys, return_index=True, return_inverse=True)
    here, following, starts = np.split(numbers, [len(log), len(log) + going.sum()])
    distinct = to_tensors(states[first], device)
    choices = np.stack([target.choice(distinct, spaces.action, 1).numpy(force=True) for target in targets])

    pairs = here * choices.shape[2] + log.actions
    counts = np.bincount(pairs, minlength=choices[0].size)
    (pair, successor), moves = np.unique([pairs[going], following], axis=1, return_counts=True)
    for choice in choices:
        spread, unlogged = np.bincount(starts, minlength=len(first)) / len(starts), 0.0
        for _ in range(min(span.steps or _LONGEST_WALK, _LONGEST_WALK)):
            visits = (spread[:, None] * choice).ravel()
            unlogged += visits[counts == 0].sum()
            spread = span.gamma * np.bincount(successor, visits[pair] * moves / counts[pair], len(first))
        if unlogged > _MOST_UNLOGGED_VISITS:
            return False
    return True

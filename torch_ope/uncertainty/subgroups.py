"""Groups of start states, by a column of the log's table."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from torch_ope.data.blocks import BLOCK_ROWS
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.estimators.protocol import Problem
from torch_ope.observations import Array

_MOST_GROUPS, _FEWEST_EPISODES = 24, 2
# A column of numbers with more values than this is cut at its quartiles.
_MOST_NUMBERS = 8


def start_groups(log: Transitions, by: str | None) -> dict[str, Array]:
    """Each group's label, and which episodes start in it. `by` is a column, or as in "age:65,75" its cuts."""
    if by is None:
        return {}
    if log.start_observations is not None:
        raise InputError(
            "--by", "it groups the log's own episodes, but other starts are given", "Leave one out"
        )
    name, cuts = _with_cuts(by)
    cells = log.column(name).iloc[log.first_rows].reset_index(drop=True)
    numeric = cells.dtype.kind in "iuf"
    if cuts and not numeric:
        raise InputError("--by", f"'{name}' does not hold numbers to cut", f"Pass --by {name}")
    if numeric and not cuts and cells.nunique() > _MOST_NUMBERS:
        cuts = sorted(set(cells.quantile([0.25, 0.5, 0.75], interpolation="lower")))
    if cuts:
        middle = [f"{low:g} < {name} <= {high:g}" for low, high in pairwise(cuts)]
        labels = [f"{name} <= {cuts[0]:g}", *middle, f"{name} > {cuts[-1]:g}"]
        places = np.where(cells.isna(), -1, np.searchsorted(cuts, cells.to_numpy(float, na_value=np.nan)))
    else:
        places, values = cells.factorize(sort=True)
        labels = [f"{name} = {value}" for value in values]
    if len(labels) > _MOST_GROUPS:
        cause = f"'{name}' makes {len(labels):,} groups, and at most {_MOST_GROUPS} are supported"
        raise InputError("--by", cause, "Name a column with fewer values")
    groups = {label: places == place for place, label in enumerate(labels)} | {f"{name} missing": places < 0}
    return {label: among for label, among in groups.items() if among.sum() >= _FEWEST_EPISODES}


def _with_cuts(by: str) -> tuple[str, list[float]]:
    number = r"\s*-?\d+(?:\.\d+)?\s*"
    found = re.fullmatch(rf"(.+):({number}(?:,{number})*)", by)
    return (found[1], sorted(set(map(float, found[2].split(","))))) if found else (by, [])


def from_starts(problem: Problem, among: Array) -> Problem:
    """The same problem, from only the start states flagged in `among`."""
    rows, nu0 = problem.rows, torch.zeros_like(problem.nu0)
    shares = rows.tensor(among / among.sum()).split(BLOCK_ROWS)
    for starts, share in zip(rows.starts(), shares, strict=True):
        nu0 += torch.stack([starts.of(k).double().t() @ share for k in range(len(nu0))])
    return replace(problem, nu0=nu0, among=among, advance=lambda _: None)

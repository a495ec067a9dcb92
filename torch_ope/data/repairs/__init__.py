"""Mistakes in a log that would silently give a wrong value.

One whose meaning is certain is repaired, with a note. Another becomes a doubt, which stops an evaluation
until the option that it names settles it.
"""

from typing import NamedTuple

import numpy as np

from torch_ope.data.columns import same_rows
from torch_ope.data.repairs import breaks, duplicates, flags, order
from torch_ope.data.repairs.propensities import check_propensities
from torch_ope.data.transitions import Transitions
from torch_ope.errors import InputError
from torch_ope.observations import Array
from torch_ope.options.logs import LogOptions


class Origin(NamedTuple):
    """What a log's format says of its rows, and so which mistakes to look for."""

    shifted: bool = False
    """Each successor was taken from the next row."""
    real_successors: bool = False
    """No tool has put a reset in place of an episode's last observation."""
    both_flags: bool = True
    """Terminations and timeouts were stored apart."""
    delimited: bool = False
    """It says where each episode begins, apart from any end flags."""
    numbered: bool = False
    """It also numbers the steps, so the rows are in order and none is there twice."""
    trusted: bool = False
    """A recorder that ran the environment wrote it, with Gymnasium's own flags."""


def _are_fillers(log: Transitions, rows: Array) -> bool:
    """Whether these rows' successors only fill a place, with their own observations or the next rows'."""
    following = log.next_observations[rows]
    return any(same_rows(following, log.observations[(rows + shift) % len(log)]).all() for shift in (0, 1))


def _with_real_ends(log: Transitions, limit: int | None, false_ends: bool, shifted: bool) -> Transitions:
    """Read terminations at `limit` as timeouts, and drop the timed-out rows that have no true successor."""
    cut = log.truncated & false_ends
    cut[-1] = false_ends or shifted
    cut &= ~log.terminated
    if len(rows := flags.time_limit_rows(log, limit)):
        marked = np.isin(np.arange(len(log)), rows)
        note = f"{len(rows):,} terminations were read as the time limit"
        log = log.only(
            slice(None), note, terminated=log.terminated & ~marked, truncated=log.truncated | marked
        )
        cut |= marked & (false_ends or _are_fillers(log, rows))
    if cut.all():
        raise InputError(log.source, "no row has a successor", "Add an array 'next_observations'")
    if not cut.any():
        return log
    note = f"{cut.sum():,} last rows were dropped, since their successors are not stored"
    return log.only(~cut, note, truncated=(log.truncated | np.append(cut[1:], False)) & ~log.terminated)


def repaired(log: Transitions, origin: Origin, options: LogOptions, env_limit: int | None) -> Transitions:
    """`log` with its mistakes repaired, and its doubts. One that was here before has only those looked at."""
    examine = log.doubts is None and not origin.trusted
    asked = {doubt.option for doubt in log.doubts or ()}
    settled = {"breaks", "time_limit"} | {name for name in asked if options.sets(name)}
    doubts = [doubt for doubt in log.doubts or () if doubt.option not in settled]
    limit = env_limit if options.time_limit is None else options.time_limit
    own_starts = options.starts is None and log.start_observations is None

    if log.doubts is None:
        check_propensities(log)
    if examine and not origin.shifted and not origin.numbered:
        log = order.by_environment(log)
    if log.doubts is None and options.repeats == "auto" and not origin.numbered:
        log = duplicates.without_repeated_rows(log, origin.shifted)
    if origin.shifted and not origin.numbered and not options.sets("observations"):
        doubts += order.order_doubts(log)
    if options.breaks == "resets" or "breaks" in asked or (log.doubts is None and not origin.delimited):
        log, unclear = breaks.with_resets(log, limit, options.breaks)
        doubts += unclear * own_starts

    sought = options.autoreset or (examine and options.autoreset is None)
    resets = flags.autoreset_rows(log, origin.shifted, options.autoreset) if sought else np.zeros(0, int)
    false_ends = not len(resets) and (
        origin.shifted or (not origin.real_successors and flags.stores_resets(log))
    )
    if len(resets):
        log = log.only(np.delete(np.arange(len(log)), resets), f"{len(resets):,} autoreset rows were removed")
    elif examine and own_starts and log.ordered and not origin.delimited:
        log, unclear = flags.without_rows_past_termination(log)
        doubts += unclear + flags.start_doubts(log)

    unsettled = options.time_limit is None and (examine or "time_limit" in asked)
    limit = limit if unsettled else options.time_limit
    # A limit that explains no termination may be the wrong one.
    if (unsettled or (examine and limit and not origin.both_flags)) and not len(
        flags.time_limit_rows(log, limit)
    ):
        doubts += flags.time_limit_doubts(log, origin.both_flags and "time_limit" not in asked)
    log = breaks.noting_lost_rows(_with_real_ends(log, limit, false_ends, origin.shifted))
    return log.noting(doubts=tuple(doubts))

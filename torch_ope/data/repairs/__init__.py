"""Mistakes in a log that would silently give a wrong value.

One whose meaning is certain is repaired, with a note. Another becomes a doubt, which stops an evaluation
until the option that it names settles it.
"""

from typing import NamedTuple

import numpy as np

from torch_ope.data.columns import same_rows
from torch_ope.data.repairs import breaks, duplicates, flags, order
from torch_ope.data.repairs.propensities import check_propensities
from torch_ope.data.transitions import Doubt, Transitions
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


def _in_order(log: Transitions, origin: Origin, options: LogOptions) -> tuple[Transitions, list[Doubt]]:
    """A new log's rows in time order and each once, or the doubt that they are."""
    if origin.numbered:
        return log, []
    if not origin.trusted and not origin.shifted:
        log = order.by_environment(log)
    if options.repeats == "auto":
        log = duplicates.without_repeated_rows(log, origin.shifted)
    return log, order.order_doubts(log) if origin.shifted and not options.sets("observations") else []


def _time_limit_doubts(log: Transitions, limit: int | None, both_flags: bool) -> list[Doubt]:
    """A limit that explains no termination may be the wrong one, so it is no better than none."""
    return [] if len(flags.time_limit_rows(log, limit)) else flags.time_limit_doubts(log, both_flags)


def repaired(log: Transitions, origin: Origin, options: LogOptions, env_limit: int | None) -> Transitions:
    """`log` with its mistakes repaired, and its doubts.

    A log that has been here before is examined only for its open doubts, which `options` may now settle.
    """
    new = log.doubts is None
    examine = new and not origin.trusted
    asked = {doubt.option for doubt in log.doubts or ()}
    # These two are raised again below, if they still stand.
    doubts = [
        d for d in log.doubts or () if d.option not in ("breaks", "time_limit") and not options.sets(d.option)
    ]
    limit = env_limit if options.time_limit is None else options.time_limit
    own_starts = options.starts is None and log.start_observations is None

    if new:
        check_propensities(log)
        log, doubts = _in_order(log, origin, options)
    if options.breaks == "resets" or "breaks" in asked or (new and not origin.delimited):
        log, unclear = breaks.with_resets(log, limit, options.breaks)
        doubts += unclear if own_starts else []

    # A row that resets an environment holds the last observation, which is otherwise lost or replaced.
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

    # The environment's limit applies only where the flags are in question. The user's always does.
    in_question = options.time_limit is None and (examine or "time_limit" in asked)
    limit = limit if in_question else options.time_limit
    if in_question or (examine and limit and not origin.both_flags):
        doubts += _time_limit_doubts(log, limit, origin.both_flags and "time_limit" not in asked)
    log = breaks.noting_lost_rows(_with_real_ends(log, limit, false_ends, origin.shifted))
    return log.noting(doubts=tuple(doubts))

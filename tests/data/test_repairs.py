"""Lost rows, copies and false ends leave the log that was really recorded, or a question."""

import numpy as np
import pytest
from helpers import assert_same_log

from torch_ope import InputError, Transitions, evaluate, load_log, save_log

NAMES = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"


def arrays_of(rows):
    return dict(zip(NAMES, map(np.array, zip(*rows, strict=True)), strict=True))


def ladder(episodes=120, top=12, limit=1000, seed=0, reset_rows=False, labels=None):
    """Action 1 climbs a rung, action 0 stays. Only the top pays, and ends the episode."""
    rng, rows, name = np.random.default_rng(seed), [], np.arange(top + 1) if labels is None else labels
    for _ in range(episodes):
        rung = 0
        for step in range(1, limit + 1):
            action = rng.integers(2)
            done = rung + action == top
            rows.append(
                (name[rung], action, 1.0 * done, name[rung + action], done, step == limit and not done)
            )
            rung += action
            if done:
                break
        rows += [(name[rung], 0, 0.0, name[0], False, False)] * reset_rows
    return arrays_of(rows)


def drift(episodes=60, length=40, seed=0, resets=True):
    """A point that drifts away from the origin. Its episodes are all cut."""
    rng = np.random.default_rng(seed)
    actions = rng.uniform(-1, 1, (episodes, length, 2))
    moves = np.concatenate([rng.uniform(-0.2, 0.2, (episodes, 1, 2)) * resets, 1 + actions], 1)
    paths = moves.cumsum(1) if resets else moves.reshape(-1, 2).cumsum(0).reshape(moves.shape)
    last = np.arange(episodes * length) % length == length - 1
    steps = (x.reshape(-1, 2) for x in (paths[:, :-1], actions, paths[:, 1:]))
    now, acted, following = steps
    return dict(zip(NAMES, (now, acted, -now[:, 0], following, 0 * last, last), strict=True))


def rows_of(arrays, rows, *without):
    return {name: array[rows] for name, array in arrays.items() if name not in without}


def without(arrays, *names):
    return rows_of(arrays, slice(None), *names)


def clean(arrays):
    return Transitions(*arrays.values())


def kept(arrays, share=0.98):
    return np.random.default_rng(1).random(len(arrays["rewards"])) < share


def doubt(log):
    return " ".join(f"{each.cause}. {each.remedy}" for each in log.doubts)


def test_lost_rows_keep_the_exact_value():
    arrays = ladder()
    results = evaluate(rows_of(arrays, kept(arrays, 0.95)), lambda s: 0 * s + 1, gamma=0.9)
    assert results[0].value == pytest.approx(0.9**11, rel=0.02)
    assert 105 < results.log.episodes <= 120 and "lost rows" in results.log.notes[-1]


@pytest.mark.parametrize("missing", [(), ("timeouts",)])
def test_no_break_within_an_episode_gives_a_start_state(missing):
    arrays = drift()
    log = load_log(rows_of(arrays, kept(arrays), *missing))
    assert 50 < len(log.starts) <= 60 and (np.abs(log.starts) > 0.2).any(1).mean() < 0.05
    assert not (log.continues[:-1] & log.breaks).any() and log.breaks.sum() > 25


def test_rows_lost_at_a_steady_beat_are_no_time_limit():
    arrays = ladder(top=30)
    log = load_log(rows_of(arrays, np.arange(len(arrays["rewards"])) % 25 != 24, "timeouts"))
    assert (log.starts > 0).mean() < 0.05


def test_breaks_that_all_lead_to_the_one_start_state_are_resets():
    arrays = ladder(top=50)
    lengths = np.random.default_rng(0).integers(20, 45, 120)
    log = clean(arrays)
    cut = np.arange(len(log)) - log.first_rows[log.episodes] < lengths[log.episodes]
    found = load_log(rows_of(arrays, cut, "timeouts"))
    assert len(found.starts) == 120 and not found.doubts


def test_breaks_that_nothing_explains_are_asked_about():
    arrays = drift()
    lengths = np.random.default_rng(0).integers(5, 40, 60)
    uneven = rows_of(arrays, (np.arange(40) < lengths[:, None]).ravel(), "timeouts")
    log = load_log(uneven)
    assert "--breaks resets" in doubt(log)
    for data in (uneven, log):
        np.testing.assert_array_equal(load_log(data, breaks="resets").starts, clean(arrays).starts)
        assert len((lost := load_log(data, breaks="lost")).starts) == 1 and not lost.doubts


@pytest.mark.parametrize("share", [0.02, 1])
def test_rows_written_twice_count_once(share):
    arrays = drift()
    twice = np.repeat(np.arange(2400), 1 + kept(arrays, share))
    assert_same_log(load_log(rows_of(arrays, twice)), clean(arrays))


def test_rows_written_twice_in_a_log_without_successors():
    arrays = drift()
    twice = np.repeat(np.arange(2400), 1 + kept(arrays, 0.03))
    assert_same_log(load_log(rows_of(arrays, twice, "next_observations")), clean(arrays), dropped=True)


def test_a_last_row_written_twice_is_no_episode():
    arrays = ladder()
    log = load_log(rows_of(arrays, np.repeat(np.arange(len(arrays["rewards"])), 1 + arrays["terminals"])))
    assert_same_log(log, clean(arrays))


@pytest.mark.parametrize("arrays", [drift(), ladder(top=3), ladder(300, top=1, limit=1)], ids=range(3))
def test_copies_of_a_log_count_once(arrays):
    thrice = {name: np.concatenate([array] * 3) for name, array in arrays.items()}
    expected = load_log(arrays)
    assert len(expected) == len(arrays["rewards"])
    for data in ([arrays] * 3, thrice):
        assert len(log := load_log(data)) == len(expected) and "copies" in log.notes[-1]
        assert log.rewards.sum() == pytest.approx(expected.rewards.sum())
        assert len(load_log(data, repeats="keep")) == 3 * len(expected)


@pytest.mark.parametrize("arrays", [drift(), ladder(top=5)], ids=["continuous", "discrete"])
def test_logs_that_overlap_share_their_episodes(arrays):
    middle = clean(arrays).first_rows[45]
    assert_same_log(load_log([rows_of(arrays, slice(middle)), arrays]), clean(arrays))


def test_episodes_that_repeat_by_chance_all_stay():
    rng = np.random.default_rng(0)
    contexts, arms = np.sort(rng.integers(30, size=6000)), np.arange(6000) % 20
    clicks = rng.random(6000) < 0.01
    bandit = dict(zip(NAMES, (contexts, arms, clicks, contexts, 1 + 0 * arms, 0 * arms), strict=True))
    for arrays in (bandit, ladder(3000, top=2), ladder(3000, top=4, limit=6)):
        assert len(log := load_log(arrays)) == len(arrays["rewards"]) and not log.doubts


@pytest.mark.parametrize("limit", [5, 20])
def test_one_flag_with_a_short_time_limit(limit, tmp_path):
    arrays = ladder(200, top=limit // 2, limit=limit)
    one_flag = without(arrays, "terminals", "timeouts") | {"done": arrays["terminals"] | arrays["timeouts"]}
    log = load_log(one_flag)
    assert f"--time_limit {limit} " in doubt(log) and load_log(log).doubts
    with pytest.raises(InputError, match="--time_limit"):
        save_log(log, tmp_path / "log.npz")
    assert not (load_log(log, time_limit=limit).terminated & arrays["timeouts"]).any()
    assert "--time_limit" in doubt(load_log(one_flag, time_limit=limit - 1))


def test_lost_rows_do_not_hide_a_time_limit():
    arrays = drift()
    lossy = rows_of(without(arrays, "terminals", "timeouts") | {"done": arrays["timeouts"]}, kept(arrays))
    assert "--time_limit 40" in doubt(load_log(lossy))
    assert not load_log(lossy, time_limit=40).terminated.any()


@pytest.mark.parametrize("episodes", [15, 200])
def test_shuffled_discrete_rows_without_successors(episodes):
    arrays = without(ladder(episodes, labels=np.random.default_rng(0).permutation(13)), "next_observations")
    assert not load_log(arrays).doubts
    order = np.random.default_rng(0).permutation(len(arrays["rewards"]))
    assert "shuffled" in doubt(load_log(rows_of(arrays, order)))


@pytest.mark.parametrize("count", [2, 3, 5])
def test_environments_in_turn_without_successors(count):
    arrays = drift(count, 400)
    arrays["observations"] = arrays["observations"] + np.repeat(np.arange(count) * 50, 400)[:, None]
    turns = np.arange(count * 400).reshape(count, -1).T.ravel()
    assert f"{count} environments" in doubt(load_log(rows_of(arrays, turns, "next_observations")))


@pytest.mark.parametrize(
    "labels", [None, np.array([5, 9, 1, 7, 3, 11, 2, 8, 4, 10, 6, 0, 12])[::-1] * 7 % 13]
)
@pytest.mark.parametrize("limit", [1000, 25])
def test_autoreset_rows_with_sparse_rewards_and_no_successors(labels, limit):
    arrays, real = (ladder(limit=limit, reset_rows=flag, labels=labels) for flag in (True, False))
    with pytest.raises(InputError, match="--autoreset true"):
        load_log(without(arrays, "next_observations"))
    assert_same_log(load_log(without(arrays, "next_observations"), autoreset=True), clean(real))
    assert len(load_log(without(real, "next_observations")).starts) == 120


@pytest.mark.parametrize("successors", [True, False])
@pytest.mark.parametrize("held", [True, False])
def test_a_goal_that_resets_nothing(successors, held):
    arrays = drift()
    there = arrays["next_observations"][:, 0] > 25
    first = there & (arrays["observations"][:, 0] <= 25)
    arrays |= {"terminals": there if held else first, "rewards": 1.0 * there}
    expected = clean(rows_of(arrays | {"timeouts": arrays["timeouts"] & ~there}, ~there | first))
    log = load_log(without(arrays, "next_observations" * (not successors)))
    assert_same_log(log, expected, dropped=not successors)
    few = rows_of(arrays, slice(7 * 40), "next_observations")
    assert "--starts" in doubt(load_log(few)) and not load_log(few, starts="first").doubts


def test_episodes_padded_with_their_last_state():
    arrays, rows = ladder(), []
    for row in zip(*arrays.values(), strict=True):
        rows += [row] + [(12, 0, 0.0, 12, True, False)] * int(row[4] and len(rows) % 3)
    assert_same_log(load_log(arrays_of(rows)), clean(arrays))


def test_timeouts_that_reset_nothing():
    arrays = drift(resets=False)
    for data in (arrays, without(arrays, "next_observations")):
        assert "through its timeouts" in doubt(log := load_log(data))
        assert not load_log(log, starts=np.zeros((1, 2))).doubts

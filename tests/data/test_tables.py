"""Tables as people save them give the clean log, or a message that names the doubt."""

import numpy as np
import pandas
import pytest
from helpers import assert_same_log
from hypothesis import given
from hypothesis import strategies as st

from torch_ope import InputError, Transitions, load_log
from torch_ope.cli.main import main

RNG = np.random.default_rng(0)
STATES = RNG.normal(size=(4, 6, 11)).round(6)
LAST = np.arange(20) % 5 == 4
LOG = Transitions(
    STATES[:, :-1].reshape(20, 11),
    RNG.integers(3, size=20),
    RNG.normal(size=20).round(6),
    STATES[:, 1:].reshape(20, 11),
    LAST & (np.arange(20) < 10),
    LAST & (np.arange(20) >= 10),
)


def frame():
    states = [
        pandas.DataFrame(x).add_prefix(p)
        for p, x in (("obs_", LOG.observations), ("next_obs_", LOG.next_observations))
    ]
    rest = {
        "action": LOG.actions,
        "reward": LOG.rewards,
        "terminated": LOG.terminated,
        "truncated": LOG.truncated,
    }
    return pandas.concat([*states, pandas.DataFrame(rest)], axis=1)


def numbered():
    return frame().assign(episode=np.arange(20) // 5, step=np.arange(20) % 5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "log.csv"


@given(
    separator=st.sampled_from(",;\t|"),
    decimal=st.sampled_from(".,"),
    header=st.sampled_from([str, str.upper, lambda name: f" {name.replace('_', ' ').title()} "]),
    flags=st.sampled_from([("False", "True"), ("FALSE", "TRUE"), ("0", "1"), ("false ", " yes")]),
    title=st.sampled_from(["", "Reward log\n\n", "sep=;\n", "Run 7, seed 3;;\n"]),
    blank=st.sampled_from(["", "\n", "  \n", None]),
    order=st.permutations(range(26)),
    switches=st.tuples(*[st.booleans()] * 4),
)
def test_any_mix_of_habits(path, separator, decimal, header, flags, title, blank, order, switches):
    index, bom, crlf, quoted = switches
    table = frame().iloc[:, list(order)]
    table = table.assign(
        **{name: np.take(flags, table[name].astype(int)) for name in ("terminated", "truncated")}
    )
    lines = table.rename(columns=header).to_csv(
        sep=separator, decimal=decimal, index=index, quoting=int(quoted)
    )
    lines = lines.splitlines(keepends=True)
    blank = separator * (25 + index) + "\n" if blank is None else blank
    text = "".join([title, *lines[:7], blank, *lines[7:], blank])
    path.write_text(text, "utf-8-sig" if bom else "utf-8", newline="\r\n" if crlf else "\n")
    assert_same_log(load_log(path), LOG)


@pytest.mark.parametrize("cell", [list, np.asarray])
def test_a_vector_in_each_cell(cell, tmp_path):
    vectors = {"state": LOG.observations, "next_state": LOG.next_observations}
    table = (
        frame()
        .iloc[:, 22:]
        .assign(**{name: [cell(row.tolist()) for row in x] for name, x in vectors.items()})
    )
    table.to_csv(tmp_path / "log.csv")
    table.to_parquet(tmp_path / "log.parquet")
    for data in (table, *tmp_path.iterdir()):
        assert_same_log(load_log(data), LOG)


def test_columns_of_other_names_are_mapped(path, capsys):
    names = {f"{when}obs_{i}": f"{when}joint {chr(97 + i)}" for i in range(11) for when in ("", "next_")}
    frame().rename(columns=names | {"reward": "profit", "action": "[b]move"}).assign(reward=9.0).to_csv(path)
    with pytest.raises(InputError, match=r"lacks observations, actions.*--columns"):
        load_log(path)
    assert_same_log(
        load_log(path, columns={"observations": "joint*", "rewards": "Profit", "actions": "[b]move"}), LOG
    )
    mapping = "{observations: [joint a, joint b], rewards: profit, actions: '[b]move'}"
    assert main(["inspect", str(path), "--columns", mapping]) == 0
    assert "next_observations: next_joint a, next_joint b;" in capsys.readouterr().out
    for columns, message in (
        ({"rewards": "gain"}, "no column matches 'gain'"),
        ({"reward": "x"}, "not a role"),
    ):
        with pytest.raises(InputError, match=message):
            load_log(path, columns=columns)


@given(st.permutations(range(20)), st.booleans(), st.booleans())
def test_episode_and_step_columns_restore_any_order(order, successors, labels):
    table = numbered().drop(columns="truncated").iloc[list(order)]
    table = table.assign(episode="run " + table.episode.astype(str)) if labels else table
    found = load_log(table if successors else table.iloc[:, np.r_[:11, 22:27]])
    if list(order) == sorted(order) or found.notes[2].startswith("the rows were sorted"):
        assert_same_log(found, LOG, dropped=not successors)
    else:
        assert len(found.starts) == 4


@pytest.mark.parametrize("successors", [True, False])
def test_a_missing_step_opens_no_episode(successors):
    table = numbered().iloc[np.r_[:7, 8:13, 12:20]]
    found = load_log(table if successors else table.drop(columns=table.filter(like="next_")))
    np.testing.assert_array_equal(found.starts, LOG.starts)
    rows = [np.flatnonzero(LOG.rewards == reward).item() for reward in found.rewards]
    assert rows == [row for row in range(20) if row not in ((7,) if successors else (6, 7, 14, 19))]
    going_on = ~found.terminated
    np.testing.assert_array_equal(found.next_observations[going_on], LOG.next_observations[rows][going_on])


def test_rows_written_twice_under_steps_that_start_again():
    assert_same_log(load_log(numbered().drop(columns="episode").iloc[np.r_[:6, 5:8, 7:15, 14:20]]), LOG)


def test_done_beside_either_flag():
    for kept in ("terminated", "truncated"):
        assert_same_log(
            load_log(frame().iloc[:, :24].assign(done=LOG.ends, **{kept: getattr(LOG, kept)})), LOG
        )


def with_cell(column, text):
    table = frame().astype({column: object})
    table.loc[6, column] = text
    return table


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (with_cell("reward", "n/a"), "'reward' is 'n/a' in data row 7"),
        (with_cell("reward", ""), "'reward' is empty in data row 7"),
        (with_cell("reward", "nan"), "'rewards' is NaN"),
        (with_cell("reward", "0,5"), "'0,5' in data row 7.*commas"),
        (with_cell("terminated", "maybe"), "'maybe' in data row 7"),
        (frame().map(lambda cell: int(bool(cell))).assign(reward="1,234"), "'1,234' in data row 1.*commas"),
        (frame().rename(columns={"obs_1": "obs_0"}), "have one name"),
        (frame().assign(rew=1.0), "could be its rewards"),
        (frame().drop(columns="next_obs_3"), "next_observations"),
        (frame().drop(columns="terminated"), "lacks terminals"),
        (frame().iloc[:0], "no rows"),
        (pandas.DataFrame({"x": [1], "y": [2]}), "none of its columns is known"),
    ],
)
def test_what_is_in_doubt_is_named(path, table, message):
    table.to_csv(path, index=False)
    with pytest.raises(InputError, match=rf"log\.csv: .*{message}"):
        load_log(path)


def test_digit_groups_beside_decimal_points(path):
    with_cell("reward", "1,234.5").to_csv(path)
    assert load_log(path).rewards[6] == 1234.5
    for cell in ("1.234,5", "1\xa0234,5"):
        path.write_text(frame().assign(reward=cell).to_csv(sep=";", decimal=","), "utf-8")
        assert load_log(path).rewards[6] == 1234.5


def test_other_encodings_and_vast_headers_are_refused(path):
    frame().to_csv(path, encoding="utf-16")
    with pytest.raises(InputError, match="Save it as CSV UTF-8"):
        load_log(path)
    path.write_text("x," * 20_000)
    with pytest.raises(InputError, match="the limit is 16,384"):
        load_log(path)


@pytest.mark.parametrize("column", [{"env_id": "Drift-v0"}, {"step": np.arange(20)}])
def test_a_column_that_shows_no_episodes_does_not_stand_in_for_timeouts(column):
    table = frame().iloc[:, np.r_[:11, 22:25]].assign(**column)
    with pytest.raises(InputError, match="--time_limit"):
        load_log(table)
    assert_same_log(load_log(table, time_limit=5), LOG, dropped=True)


def test_environments_that_take_turns_and_count_their_episodes_steps():
    turns = np.arange(20).reshape(2, 10).T.ravel()
    table = numbered().assign(env=np.arange(20) // 10).iloc[turns]
    assert_same_log(load_log(table.drop(columns="episode")), LOG)
    with pytest.raises(InputError, match="from step 1 to step 1"):
        load_log(table.assign(episode=table.episode % 2).drop(columns="env"))

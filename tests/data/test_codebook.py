"""Tables of real decisions: text, gaps and other columns come back as they were given."""

from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from helpers import assert_same_log
from pandas.testing import assert_frame_equal, assert_series_equal

from torch_ope import InputError, evaluate, load_log, save_log

SEEN = ["age", "clinic", "smoker", "glucose", "insured"]
COLUMNS = {"observations": SEEN, "actions": "drug", "episode": "patient"}
OPTIONS = {"columns": COLUMNS, "time_limit": 6}


def visits(patients=60, seed=0):
    """Patients with up to 6 visits. Those with 6 were cut, and the others' last visit pays."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 7, patients)
    patient, size = np.repeat(np.arange(patients), lengths), lengths.sum()
    step = np.arange(size) - np.repeat(lengths.cumsum() - lengths, lengths)
    return pandas.DataFrame(
        {
            "patient": [f"P{number:03}" for number in patient],
            "step": step,
            "age": rng.integers(20, 90, patients)[patient],
            "clinic": pandas.Series(rng.choice(["north", "south, old", "", "Östra"], size)).replace("", None),
            "smoker": rng.choice(["yes", "no"], patients)[patient],
            "glucose": np.where(rng.random(size) < 0.2, np.nan, rng.normal(6, 1, size).round(2)),
            "insured": rng.random(size) < 0.5,
            "drug": rng.choice(["wait", "insulin", "diet"], size),
            "propensity": rng.uniform(0.2, 0.5, size).round(3),
            "reward": 1.0 * ((step == lengths[patient] - 1) & (step < 5)),
            "advice": rng.choice(["wait", "diet"], size),
            "row": np.arange(size),
        }
    )


TABLE = visits()


def assert_rows_of(log, table):
    """Everything that the log holds of each row is what the table has in it."""
    kept = table.set_index("row").loc[log.column("row")].reset_index()
    assert_frame_equal(log.codebook.frame(log.observations), kept[SEEN])
    assert list(np.take(log.codebook.actions, log.actions)) == list(kept.drug)
    np.testing.assert_array_equal(log.propensities, kept.propensity)
    later = table.set_index("row").groupby("patient").shift(-1).loc[kept.row].reset_index()
    for name in ("advice", "clinic", "glucose"):
        assert_series_equal(log.column(name), kept[name])
        assert_series_equal(log.column(name, following=True), later[name])


@pytest.mark.parametrize(
    "form", ["frame", "indexed", "categorical", "shuffled", "csv", "european", "parquet"]
)
def test_a_table_comes_back_as_it_was(form, tmp_path):
    data = tmp_path / ("log.parquet" if form == "parquet" else "log.csv")
    if form == "parquet":
        TABLE.to_parquet(data)
    elif form == "csv":
        TABLE.to_csv(data)
    elif form == "european":
        TABLE.assign(glucose=TABLE.glucose.map(lambda x: str(x).replace(".", ",")).fillna("NA")).to_csv(
            data, sep=";", decimal=","
        )
    else:
        data = {
            "frame": TABLE,
            "indexed": TABLE.set_index(["patient", "step"]),
            "categorical": TABLE.astype({"clinic": "category", "drug": "category", "patient": "category"}),
            "shuffled": TABLE.sample(frac=1, random_state=0),
        }[form]
    log = load_log(data, **OPTIONS)
    assert list(log.column("row")) == list(TABLE.row[TABLE.step < 5]) and not log.doubts
    assert log.terminated.sum() == TABLE.reward.sum() and len(log.starts) == 60
    assert log.codebook.actions == ("diet", "insulin", "wait")
    assert_rows_of(log, TABLE)


def test_imagined_observations_become_the_nearest_rows():
    log = load_log(TABLE, **OPTIONS)
    noise = np.random.default_rng(0).uniform(-0.004, 0.004, log.observations.shape)
    imagined = torch.tensor(log.observations + noise, dtype=torch.float32)
    assert_frame_equal(log.codebook.frame(imagined), log.codebook.frame(log.observations), check_exact=True)


@pytest.mark.parametrize("name", ["log.npz", "log.hdf5"])
def test_a_sample_is_saved_with_its_own_rows_alone(name, tmp_path):
    log = load_log(TABLE, **OPTIONS)
    save_log(part := log.only(log.episodes % 3 == 0, ""), tmp_path / name)
    assert_same_log(found := load_log(tmp_path / name), part)
    assert_rows_of(found, TABLE)
    assert found.table["patient"].unique().to_pylist() == list(TABLE.patient.unique()[::3])
    with pytest.raises(InputError, match="Minari has no place"):
        save_log(log, tmp_path / "dataset")


@pytest.mark.parametrize("name", ["log_2.npz", "log_2.hdf5"])
def test_the_stored_format_opens(name):
    assert_rows_of(load_log(Path(__file__).parents[1] / "stored" / name), visits(8))


def test_tables_with_different_categories_and_gaps_share_one_encoding():
    first = TABLE[TABLE.patient < "P030"]
    second = TABLE[TABLE.patient >= "P030"].fillna({"glucose": 5.125})
    second = second.replace({"clinic": {"north": "east"}, "drug": {"diet": "surgery"}})
    whole = pandas.concat([first, second])
    assert_rows_of(log := load_log([first, second], **OPTIONS), whole)
    np.testing.assert_array_equal(log.actions, load_log(whole, **OPTIONS).actions)


def test_start_states_are_encoded_as_the_log_is(tmp_path):
    starts = TABLE[TABLE.clinic == "north"][SEEN].reset_index(drop=True)
    starts.iloc[:, ::-1].to_csv(tmp_path / "starts.csv")
    for given in (starts, tmp_path / "starts.csv"):
        log = load_log(TABLE, starts=given, **OPTIONS)
        assert_frame_equal(log.codebook.frame(log.starts), starts)
    log = load_log(TABLE, starts=(later := TABLE[TABLE.patient > "P049"]), **OPTIONS)
    assert list(log.codebook.frame(log.starts).age) == list(later.age[later.step == 0])
    with pytest.raises(InputError, match="'clinic' is 'west' in data row 1"):
        load_log(TABLE, starts=starts.assign(clinic="west"), **OPTIONS)


def test_numbers_may_be_categories():
    table = TABLE.assign(drug=TABLE.drug.map({"wait": 700, "insulin": 12, "diet": 5}), age=TABLE.age // 30)
    log = load_log(table, columns=COLUMNS | {"categories": ["drug", "age"]}, time_limit=6)
    assert log.codebook.actions == (5, 12, 700) and log.codebook.variables[0].categories == (0, 1, 2)
    assert_rows_of(log, table)


def test_a_bandit_of_categories_has_the_exact_value_of_its_policys_table(tmp_path):
    rng = np.random.default_rng(0)
    cells = {"obs_0": ["b", "a"], "obs_1": ["x", "y", None], "action": ["red", "green", "blue"]}
    table = pandas.DataFrame({name: rng.choice(values, 2000) for name, values in cells.items()})
    table["reward"] = rng.random(2000) + (table.obs_0 == "a") * (table.action == "red")
    policy = table[["obs_0", "obs_1"]].drop_duplicates()
    policy["policy_action"] = np.where(policy.obs_0 == "a", "red", "green")
    rows = table.merge(policy)
    means = rows[rows.action == rows.policy_action].groupby(["obs_0", "obs_1"], dropna=False).reward.mean()
    exact = policy.merge(means.reset_index()).merge(table[["obs_0", "obs_1"]]).reward.mean()
    policy.loc[-1] = ["Unseen", "x", "blue"]
    policy.to_csv(tmp_path / "policy.csv", index=False)
    assert evaluate(table, tmp_path / "policy.csv", horizon=1)[0].value == pytest.approx(exact, rel=1e-3)
    policy.assign(policy_action="pink").to_csv(tmp_path / "policy.csv", index=False)
    with pytest.raises(InputError, match=r"'policy_action' is 'pink' in data row 1.*blue, green, red"):
        evaluate(table, tmp_path / "policy.csv", horizon=1)


@pytest.mark.parametrize("flag", [True, False])
def test_successors_that_are_blank_where_episodes_end(flag):
    table = TABLE[TABLE.groupby("patient").step.transform("max") < 5].assign(terminated=TABLE.reward > 0)
    table = table if flag else table.drop(columns="terminated")
    seen = ["age", "clinic", "glucose"]
    options = OPTIONS | {"columns": COLUMNS | {"observations": seen}}
    log = load_log(table.join(table.groupby("patient")[seen].shift(-1).add_prefix("next_")), **options)
    expected = load_log(table, **options)
    np.testing.assert_array_equal(log.observations, expected.observations)
    np.testing.assert_array_equal(*(each.next_observations[~each.terminated] for each in (log, expected)))


def test_visits_that_change_nothing_are_no_repeats():
    table = TABLE.copy()
    table.loc[table.step == 2, [*SEEN, "drug"]] = table[[*SEEN, "drug"]].shift()
    assert len(load_log(table, **OPTIONS)) == (table.step < 5).sum()


def test_bands_of_a_number_are_categories():
    log = load_log(TABLE.assign(age=pandas.cut(TABLE.age, [0, 50, 100])), **OPTIONS)
    assert log.codebook.variables[0].categories == ("(0, 50]", "(50, 100]")


@pytest.mark.parametrize("kind", ["datetime64[s]", str])
def test_dates_give_the_order(kind):
    dates = pandas.Timestamp("2024-01-01") + pandas.to_timedelta(TABLE.row**2, "h")
    log = load_log(TABLE.assign(step=dates.astype(kind)).sample(frac=1, random_state=0), **OPTIONS)
    assert_same_log(log, load_log(TABLE, **OPTIONS))


def test_an_outcome_that_comes_only_at_the_limit_is_not_dropped():
    table = TABLE[TABLE.groupby("patient").step.transform("max") == 5]
    table = table.assign(reward=1.0 * (table.step == 5))
    with pytest.raises(InputError, match="--time_limit 0"):
        load_log(table, **OPTIONS)
    assert load_log(table, columns=COLUMNS, time_limit=0).rewards.sum() == table.reward.sum()


def test_a_score_for_treatment_is_no_propensity_of_the_action_taken():
    rng = np.random.default_rng(0)
    score = rng.uniform(0.1, 0.6, 1000)
    treated = rng.random(1000) < score
    table = pandas.DataFrame({"obs": score, "action": np.where(treated, "treat", "none"), "reward": 1.0})
    with pytest.raises(InputError, match="probability of action 'treat'"):
        load_log(table.assign(propensity_score=score), time_limit=1)
    taken = np.where(treated, score, 1 - score)
    np.testing.assert_array_equal(load_log(table.assign(pscore=taken), time_limit=1).propensities, taken)


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("propensity", 0, "'propensity' is 0 in data row 7"),
        ("propensity", 1.5, "'propensity' is 1.5 in data row 7"),
        ("propensity", None, "'propensity' is empty in data row 7"),
        ("drug", None, "'drug' is empty in data row 7"),
        ("drug", "Wait", "'Wait', 'wait', which differ only in case"),
        ("clinic", "south,\xa0old", "differ only in case or spacing"),
        ("glucose", "<0.5", "'glucose' is '<0.5' in data row 7"),
        ("patient", None, "'patient' is empty in data row 7"),
    ],
)
def test_a_bad_cell_is_named(column, cell, message, tmp_path):
    table = TABLE.astype({column: object})
    table.loc[6, column] = cell
    table.to_csv(tmp_path / "log.csv")
    with pytest.raises(InputError, match=message):
        load_log(tmp_path / "log.csv", **OPTIONS)


def test_amounts_with_a_unit_are_no_categories():
    with pytest.raises(InputError, match=r"'age' is '\d+ years' in data row 1"):
        load_log(TABLE.assign(age=TABLE.age.astype(str) + " years"), **OPTIONS)


def test_a_column_that_is_not_there_is_named():
    with pytest.raises(InputError, match=r"no column 'sex'.*age, clinic"):
        load_log(TABLE, **OPTIONS).column("sex")


def test_patients_who_join_later_keep_their_rows():
    days = pandas.to_timedelta(TABLE.step + 30 * (TABLE.patient > "P050"), "D")
    assert len(load_log(TABLE.assign(step=pandas.Timestamp("2024-01-01") + days), **OPTIONS).starts) == 60


def test_two_episodes_under_one_label_do_not_hide_the_time_limit():
    table = visits(300).drop(columns="step")
    table = table[table.groupby("patient").row.transform("size") != 5]
    table.loc[table.patient < "P004", "patient"] = "P000"
    with pytest.raises(InputError, match="episodes stop at the limit"):
        load_log(table, **OPTIONS)

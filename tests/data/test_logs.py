"""Log files, their checks, and collection."""

import gymnasium
import h5py
import numpy as np
import pytest
import torch
from helpers import Touch, constant
from hypothesis import given
from hypothesis import strategies as st

import torch_ope
from torch_ope import InputError, load_log, save_log
from torch_ope.data.transitions import COLUMNS


def episodes(lengths_and_terminals=((3, True), (4, False), (2, True), (3, False))):
    """D4RL arrays in which episode e's observations count up from 100·e."""
    rows = [
        (100 * e + t, 0, 1, 100 * e + t + 1, t == n - 1 and ends, t == n - 1 and not ends)
        for e, (n, ends) in enumerate(lengths_and_terminals)
        for t in range(n)
    ]
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    return dict(zip(names, np.array(rows, np.float32).T[:, :, None].copy(), strict=True))


def without(arrays, *names):
    return {name: array for name, array in arrays.items() if name not in names}


@pytest.mark.parametrize("suffix", [".npz", ".hdf5", ".H5"])
def test_round_trip(cartpole_log, tmp_path, suffix):
    log = load_log(cartpole_log)
    save_log(log, tmp_path / f"log{suffix}")
    again = load_log(tmp_path / f"log{suffix}")
    assert again.spaces == log.spaces and again.spaces.env == "CartPole-v1"
    for column in COLUMNS:
        np.testing.assert_array_equal(getattr(again, column), getattr(log, column), strict=True)
    assert [path.name for path in tmp_path.iterdir()] == [f"log{suffix}"]


def test_files_as_other_tools_save_them_give_the_same_estimate(cartpole_log, checkpoint, tmp_path):
    arrays = without(np.load(cartpole_log), "torch_ope_format", "torch_ope_spaces")
    columns = {name: array.astype(">f8").reshape(len(array), -1) for name, array in arrays.items()}
    np.savez_compressed(tmp_path / "floats.npz", **columns, infos=np.array([{}]))
    np.savez(tmp_path / "no_timeouts.npz", **without(arrays, "timeouts"))
    with h5py.File(tmp_path / "d4rl.hdf5", "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, compression="gzip")
        file["metadata/algorithm"] = "PPO"
    expected = torch_ope.evaluate(cartpole_log, checkpoint, features="agent", stochastic=True)[0]
    for path in tmp_path.iterdir():
        (found,) = torch_ope.evaluate(path, checkpoint, features="agent", stochastic=True)
        assert (found.value, found.interval) == (expected.value, expected.interval)


@given(st.lists(st.tuples(st.integers(2, 6), st.booleans()), min_size=1, max_size=8), st.booleans())
def test_no_row_leads_across_a_reset(shapes, shifted_copy):
    arrays = episodes(shapes)
    if shifted_copy and len(shapes) > 1:
        arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    else:
        del arrays["next_observations"]
    log = load_log(arrays)
    going_on = ~log.terminated
    np.testing.assert_array_equal(log.next_observations[going_on], log.observations[going_on] + 1)
    assert len(log) == sum(n - (not ends) for n, ends in shapes)
    assert log.starts.ravel().tolist() == [100 * e for e in range(len(shapes))]
    assert log.terminated.sum() == sum(ends for _, ends in shapes)


def test_time_limits_are_found_from_the_environment_or_asked_for():
    bare = without(episodes([(4, False), (2, True), (4, False), (4, True)]), "timeouts", "next_observations")
    assert load_log(bare, time_limit=4).starts.ravel().tolist() == [0, 100, 200, 300]
    with pytest.raises(InputError, match="--env"):
        load_log(bare)


def test_shuffled_rows_need_start_states(cartpole_log, checkpoint):
    log = load_log(cartpole_log)
    order = np.random.default_rng(0).permutation(len(log))
    columns = [getattr(log, column)[order] for column in COLUMNS]
    with pytest.raises(InputError, match="start_observations"):
        torch_ope.evaluate(torch_ope.Transitions(*columns), checkpoint)
    shuffled = torch_ope.Transitions(*columns, start_observations=log.starts)
    values = [torch_ope.evaluate(x, checkpoint, features=lambda s: s)[0].value for x in (log, shuffled)]
    assert values[1] == pytest.approx(values[0], rel=2e-3)


def changed(name, row, value):
    arrays = episodes()
    arrays[name][row] = value
    return arrays


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (changed("rewards", 5, np.nan), "'rewards' is NaN or infinite at row 5"),
        (changed("next_observations", 2, -np.inf), "'next_observations' is NaN or infinite at row 2"),
        (changed("terminals", 7, 2), "'terminals' is 2.0 at row 7"),
        (without(episodes(), "rewards"), "lacks rewards"),
        (episodes() | {"actions": np.zeros(11)}, "differ in length.*actions 11"),
        (episodes() | {"rewards": np.zeros((12, 2))}, r"'rewards' has shape \(12, 2\)"),
        (episodes() | {"next_observations": np.zeros((12, 2))}, r"'next_observations' has shape \(2,\)"),
        (episodes() | {"actions": np.array(["left"] * 12)}, "'actions' is <U4"),
        ({name: array[:0] for name, array in episodes().items()}, "empty"),
        (episodes() | {"torch_ope_format": 99}, "newer"),
    ],
)
def test_bad_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=rf"bad\.npz: .*{message}"):
        load_log(tmp_path / "bad.npz")


@pytest.mark.parametrize("suffix", [".npz", ".hdf5"])
@pytest.mark.parametrize("share", [0, 0.3, 0.99])
def test_a_cut_file_is_named(cartpole_log, tmp_path, suffix, share):
    path = tmp_path / f"cut{suffix}"
    save_log(load_log(cartpole_log), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cut{suffix}: cannot be read"):
        load_log(path)


def test_loading_a_log_runs_no_code(tmp_path):
    np.savez(tmp_path / "log.npz", **episodes() | {"actions": np.array([Touch(tmp_path / "marker")] * 12)})
    with pytest.raises(InputError):
        load_log(tmp_path / "log.npz")
    assert not (tmp_path / "marker").exists()


def test_collected_rows_are_real_steps_with_both_flags_apart():
    pump = lambda s: 2 * (s[:, 1] >= 0).long()  # noqa: E731
    idle = lambda s: torch.ones(len(s), dtype=torch.long)  # noqa: E731
    log = torch_ope.collect("MountainCar-v0", [pump, idle], 2001)
    assert len(log) == 2001
    env = gymnasium.make("MountainCar-v0").unwrapped
    for row in range(len(log)):
        env.state = log.observations[row]
        following, reward, terminated, *_ = env.step(log.actions[row])
        np.testing.assert_allclose(log.next_observations[row], following, atol=1e-6)
        assert (log.rewards[row], log.terminated[row]) == (reward, terminated)
    assert log.terminated[:1001].sum() >= 5
    assert np.flatnonzero(log.truncated[1001:]).tolist() == [199, 399, 599, 799, 999]
    assert not log.starts[:, 1].any()


def test_noise_is_seeded_and_measured_in_half_ranges():
    first, again, other = (
        torch_ope.collect("Pendulum-v1", constant(0.0), 4000, action_noise=0.2, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first.actions.std() == pytest.approx(0.4, rel=0.05)
    np.testing.assert_array_equal(first.next_observations, again.next_observations)
    assert (first.actions != other.actions).all()
    mixed = torch_ope.collect("Pendulum-v1", constant(9.0), 4000, epsilon=0.25)
    assert np.mean(mixed.actions == 2) == pytest.approx(0.75, abs=0.03)


def test_collect_refuses_noise_that_it_cannot_apply(checkpoint):
    with pytest.raises(InputError, match="action_noise needs continuous actions"):
        torch_ope.collect("CartPole-v1", checkpoint, 10, action_noise=0.5)


def test_dict_observations_read_alike_from_every_layout(tmp_path):
    arrays = episodes([(4, False), (3, True)])
    named = {
        name: {"speed": arrays[name], "gear": arrays[name].reshape(-1).astype(int) % 3}
        for name in ("observations", "next_observations")
    }
    with h5py.File(tmp_path / "groups.hdf5", "w") as file:
        file.update(without(arrays, *named))
        file.update({f"{name}/{key}": part for name, parts in named.items() for key, part in parts.items()})
    torch_ope.save_log(load_log(tmp_path / "groups.hdf5"), tmp_path / "structured.npz")
    for path in tmp_path.iterdir():
        log = load_log(path)
        assert log.starts["gear"].tolist() == [0, 1]
        np.testing.assert_array_equal(log.next_observations["speed"], arrays["next_observations"])

    with pytest.raises(InputError, match="'observations/speed' is NaN"):
        load_log(arrays | named | {"observations": {"speed": np.nan * arrays["observations"]}})
    with pytest.raises(InputError, match="'next_observations' has shape"):
        load_log(arrays | {"observations": named["observations"]})

"""The same transitions, written by each real tool, give the same log."""

import json
import pickle
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path

import gymnasium
import h5py
import minari
import numpy as np
import pandas
import pytest
import torch
from helpers import Touch, assert_same_log, constant
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.save_util import save_to_pkl

import torch_ope
from torch_ope import InputError, evaluate, load_log, save_log
from torch_ope.cli.main import main
from torch_ope.data.formats.named_arrays import to_arrays

TESTS = Path(__file__).parents[1]
LOG = torch_ope.collect("Pendulum-v1", constant(0.0), 900, epsilon=1.0)


@pytest.fixture(autouse=True)
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def to_minari(log, layout, last=True, **spaces):
    buffers = []
    for rows in np.split(np.arange(len(log)), log.first_rows[1:]):
        seen = np.concatenate([log.observations[rows], log.next_observations[rows[-1:]][: int(last)]])
        flags = {"terminations": log.terminated[rows], "truncations": log.truncated[rows]}
        buffers.append(
            EpisodeBuffer(observations=seen, actions=log.actions[rows], rewards=log.rewards[rows], **flags)
        )
    with warnings.catch_warnings(action="ignore"):
        spaces = spaces or {"env": log.spaces.env}
        return minari.create_dataset_from_buffers("tests/log-v0", buffers, data_format=layout, **spaces)


@pytest.mark.parametrize("layout", ["hdf5", "arrow", "parquet"])
def test_minari_by_id_folder_or_object(layout, cartpole_log, tmp_path):
    log = load_log(cartpole_log).only(slice(1500), "")
    log.truncated[-1] = not log.terminated[-1]
    dataset, folder = to_minari(log, layout), tmp_path / "minari" / "tests" / "log-v0"
    for data in ("tests/log-v0", folder, folder / "data", dataset):
        assert_same_log(found := load_log(data), log)
        assert found.spaces == log.spaces
    assert len(load_log(dataset.filter_episodes(lambda episode: episode.id == 1))) == len(dataset[1])
    with pytest.raises(InputError, match="minari download tests/other-v0"):
        load_log("tests/other-v0")


def test_minari_episodes_with_no_last_observation():
    to_minari(LOG, "hdf5", last=False)
    assert_same_log(load_log("tests/log-v0"), LOG, dropped=True)


@pytest.mark.parametrize("layout", ["hdf5", "arrow"])
def test_minaris_jpeg_images_are_what_it_would_show(layout):
    images = np.random.default_rng(0).integers(256, size=(7, 32, 40, 3), dtype=np.uint8)
    log = torch_ope.Transitions(images[:-1], [0] * 6, [1] * 6, images[1:], [0] * 6, [0] * 6)
    space = gymnasium.spaces.Box(0, 255, (32, 40, 3), np.uint8)
    dataset = to_minari(log, layout, observation_space=space, action_space=gymnasium.spaces.Discrete(2))
    found = load_log("tests/log-v0")
    np.testing.assert_array_equal(found.next_observations, dataset[0].observations[1:], strict=True)
    assert "JPEG" in found.notes[-1]


def test_minari_never_makes_the_environment_that_it_names(tmp_path, monkeypatch):
    to_minari(LOG, "hdf5")
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "minari/tests/log-v0/data/metadata.json"
    about = json.loads(file.read_text())
    spec = json.loads(about["env_spec"])
    file.write_text(json.dumps(about | {"env_spec": json.dumps(spec | {"kwargs": {"g": 1.6}})}))
    assert load_log("tests/log-v0").spaces.env is None
    del about["action_space"]
    file.write_text(json.dumps(about | {"env_spec": json.dumps(spec | {"entry_point": "trap:Env"})}))
    with pytest.raises(InputError, match=r"metadata\.json"):
        load_log("tests/log-v0")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("env", ["Pendulum-v1", "Blackjack-v1"])
def test_collect_writes_a_dataset_that_minari_opens(env, tmp_path):
    policy = constant(0.0) if "Pendulum" in env else lambda s: 0 * s[0]
    log = torch_ope.collect(env, policy, 500, epsilon=1.0, out=tmp_path / "minari" / "mine-v0")
    dataset = minari.load_dataset("mine-v0")
    assert dataset.total_steps == 500 and dataset.observation_space == gymnasium.make(env).observation_space
    np.testing.assert_array_equal(np.concatenate([episode.actions for episode in dataset]), log.actions)
    assert dataset.recover_environment().spec.id == env
    assert_same_log(load_log("mine-v0"), log)
    with pytest.raises(InputError, match="exists already"):
        torch_ope.collect(env, policy, 5, out=tmp_path / "minari" / "mine-v0")


def test_d3rlpy():
    assert_same_log(
        load_log(TESTS / "written/d3rlpy_log.h5"), load_log(TESTS / "stored/log_1.npz"), dropped=True
    )


def test_d3rlpy_before_1_1_has_its_rewards_one_row_late(tmp_path):
    log = load_log(TESTS / "stored/log_1.npz")
    episodes = np.split(np.arange(len(log)), log.first_rows[1:])
    late = {
        "observations": [np.append(log.observations[e], log.next_observations[e[-1:]], 0) for e in episodes],
        "actions": [np.append(log.actions[e], log.actions[:1], 0) for e in episodes],
        "rewards": [np.append(0, log.rewards[e]) for e in episodes],
        "terminals": [np.append(0, log.terminated[e]) for e in episodes],
        "episode_terminals": [np.append(0 * e, 1) for e in episodes],
    }
    with h5py.File(tmp_path / "1.0.h5", "w") as file:
        file.update({name: np.concatenate(parts) for name, parts in late.items()}, discrete_action=True)
    assert_same_log(load_log(tmp_path / "1.0.h5"), log)
    with h5py.File(tmp_path / "1.1.h5", "w") as file:
        file.update({name: to_arrays(log)[name] for name in list(late)[:4]}, episode_terminals=log.ends)
        file.update(discrete_action=True, version="1.0")
    assert_same_log(load_log(tmp_path / "1.1.h5"), log, dropped=True)


def filled(log, size, **options):
    buffer, half = (
        ReplayBuffer(size, log.spaces.observation, log.spaces.action, **options),
        log.spaces.action.high,
    )
    for row in range(len(log)):
        columns = log.observations, log.next_observations, log.actions / half, log.rewards, log.ends
        buffer.add(
            *(column[row : row + 1] for column in columns), [{"TimeLimit.truncated": log.truncated[row]}]
        )
    return buffer


def test_a_replay_buffer_with_its_actions_scaled_back(tmp_path):
    save_to_pkl(tmp_path / "buffer.pkl", buffer := filled(LOG, 5000))
    for data in (buffer, tmp_path / "buffer.pkl"):
        assert_same_log(load_log(data), LOG)


@pytest.mark.parametrize("bound", [2.0, 0.4])
@pytest.mark.parametrize("scaled", [True, False])
def test_a_buffers_actions_show_their_units(bound, scaled):
    spaces = replace(LOG.spaces, action=gymnasium.spaces.Box(-bound, bound, (1,)))
    log = replace(LOG, actions=LOG.actions * bound / 2, spaces=spaces)
    buffer = filled(log, 1000)
    buffer.actions *= 1 if scaled else bound
    assert_same_log(found := load_log(buffer), log)
    assert not found.doubts


def test_a_buffer_that_was_never_told_of_timeouts_keeps_its_start_states():
    buffer = filled(LOG, 1000)
    buffer.dones[:] = buffer.timeouts[:] = 0
    np.testing.assert_array_equal(load_log(buffer).starts, LOG.starts)


def test_a_buffer_whose_actions_fit_both_units_is_asked_about():
    buffer = filled(log := replace(LOG, actions=LOG.actions / 4), 1000)
    job = {"policies": constant(0.2), "features": lambda s: s, "gamma": 0.9}
    for data in (buffer, load_log(buffer)):
        with pytest.raises(InputError, match=r"--actions scaled.*--actions as-is"):
            evaluate(data, **job)
        assert evaluate(data, actions="scaled", **job)[0].value == pytest.approx(
            evaluate(log, **job)[0].value, rel=1e-4
        )


@pytest.mark.parametrize("shared", [False, True])
def test_a_full_ring_loses_the_episode_whose_start_is_overwritten(shared):
    buffer = filled(
        log := LOG.only(slice(800), ""),
        650,
        optimize_memory_usage=shared,
        handle_timeout_termination=not shared,
    )
    if shared:
        assert "--time_limit 200" in load_log(buffer).doubts[0].remedy
    assert_same_log(load_log(buffer, env="Pendulum-v1"), log.only(slice(200, None), ""), dropped=shared)


@pytest.mark.parametrize(("algorithm", "env_id"), [(SAC, "Pendulum-v1"), (DQN, "MountainCar-v0")])
def test_an_agents_own_buffer_of_several_environments_holds_real_steps(algorithm, env_id, tmp_path):
    model = algorithm("MlpPolicy", make_vec_env(env_id, 3, seed=0), learning_starts=10**6, buffer_size=2000)
    model.learn(900).save_replay_buffer(tmp_path / "buffer")
    log, env = load_log(tmp_path / "buffer.pkl"), gymnasium.make(env_id).unwrapped
    assert (len(log), len(log.starts), log.terminated.sum()) == (900, 6, 0)
    for seen, action, following in zip(log.observations, log.actions, log.next_observations, strict=True):
        env.state = np.array([np.arctan2(seen[1], seen[0]), seen[2]]) if algorithm is SAC else seen
        np.testing.assert_allclose(
            env.step(action if algorithm is SAC else action.item())[0], following, atol=1e-4
        )


def test_arrays_and_tensors_in_memory_under_common_names():
    names = "obs", "action", "Reward", "next_obs", "terminated", "truncations"
    arrays = dict(zip(names, to_arrays(LOG).values(), strict=False))
    tensors = {
        name: torch.tensor(array, requires_grad=array.dtype.kind == "f") for name, array in arrays.items()
    }
    for data in (arrays, tensors, {name: list(column) for name, column in tensors.items()}):
        assert_same_log(load_log(data), LOG)
    with pytest.raises(InputError, match=r"obs, state could be its observations.*--columns"):
        load_log(arrays | {"state": LOG.rewards})
    assert_same_log(load_log(arrays | {"state": LOG.rewards}, columns={"observations": "obs"}), LOG)


def test_several_files_are_one_log_and_give_its_estimate(cartpole_log, checkpoint, tmp_path, capsys):
    log = load_log(cartpole_log)
    cut = log.first_rows[len(log.first_rows) // 2]
    save_log(log.only(slice(cut), ""), tmp_path / "first.hdf5")
    rest = {name: list(array[cut:]) for name, array in list(to_arrays(log).items())[:6]}
    pandas.DataFrame(rest).to_parquet(tmp_path / "second")
    job = ["--policies", checkpoint, "--features", "agent", "--stochastic", "--out", tmp_path]
    assert (
        main(list(map(str, ["evaluate", "--data", tmp_path / "first.hdf5", tmp_path / "second", *job]))) == 0
    )
    assert (
        torch_ope.load_results(tmp_path)[0] == evaluate(log, checkpoint, features="agent", stochastic=True)[0]
    )
    assert "second: Parquet table" in capsys.readouterr().out
    with pytest.raises(InputError, match="does not match the other logs"):
        load_log([log, LOG])


def test_start_states_from_a_file_an_array_or_the_environment(tmp_path):
    starts = LOG.observations[5:9]
    np.save(tmp_path / "a.npy", starts)
    np.savez(tmp_path / "a.npz", starts)
    pandas.DataFrame(starts).add_prefix("obs_").to_csv(tmp_path / "a.csv")
    for source in (starts, torch.tensor(starts), *tmp_path.glob("a.*")):
        np.testing.assert_allclose(load_log(LOG, starts=source).starts, starts, rtol=1e-6)
    save_log(LOG, tmp_path / "log.npz")
    np.testing.assert_array_equal(load_log(LOG, starts=tmp_path / "log.npz").starts, LOG.starts)
    speeds = load_log(LOG, starts="env").starts[:, 2]
    assert len(speeds) == 1024 and speeds.std() == pytest.approx(3**-0.5, rel=0.05)
    results = evaluate(LOG, constant(0.0), features=lambda s: s, starts=starts, out=tmp_path)
    assert results.settings["starts"] == "an array"


def test_inspect_says_what_it_inferred(checkpoint, tmp_path, capsys):
    arrays = to_arrays(LOG)
    np.savez(tmp_path / "log.npz", **{k: arrays[k] for k in list(arrays)[:4]}, dones=LOG.truncated)
    assert main(["inspect", str(tmp_path / "log.npz"), str(checkpoint), str(TESTS / "written/iql.d3")]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for part in (
        "transitions: 900",
        "Box(3,), as the arrays",
        "in doubt: 4 episodes terminate at step 200",
        "step: 8,192",
    ):
        assert part in text
    assert "a d3rlpy model" in text and "normaliser: its own" in text
    assert main(["inspect", str(tmp_path / "log.npz"), "--states", str(tmp_path / "log.npz")]) == 2


def test_sizes_links_and_nesting_are_refused_before_any_reading(tmp_path):
    save_log(LOG, tmp_path / "other.hdf5")
    changes = {
        "bytes of arrays": lambda file: file.create_dataset("observations", (10**12, 3), "f4", chunks=True),
        "is a link": lambda file: file.update(
            observations=h5py.ExternalLink(tmp_path / "other.hdf5", "observations")
        ),
        "another file": lambda file: file.create_dataset(
            "observations", (900, 3), "f4", external=tmp_path / "other.hdf5"
        ),
        "levels of nesting": lambda file: file.create_group("observations").update(
            again=file["observations"]
        ),
    }
    for message, change in changes.items():
        save_log(LOG, tmp_path / "log.hdf5")
        with h5py.File(tmp_path / "log.hdf5", "a") as file:
            del file["observations"]
            change(file)
        with pytest.raises(InputError, match=message):
            load_log(tmp_path / "log.hdf5")


def test_a_pickle_is_never_run(tmp_path):
    (tmp_path / "log.pkl").write_bytes(pickle.dumps(Touch(tmp_path / "marker")))
    with pytest.raises(InputError, match="no Stable-Baselines3 replay buffer"):
        load_log(tmp_path / "log.pkl")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x02Nr\x00\x00\x00\x08.", "memo slot 134,217,728"),
        (b"\x80\x02})" + b"\x85" * 10**6 + b"Ns.", "nests tuples 101 deep"),
        (b"\x80\x02})" + b"2\x86" * 60 + b"Ns.", "values in all"),
        (b"\x80\x02})" + b"q\x000h\x00Nb\x85" * 10**4 + b"Ns.", "nests tuples 101 deep"),
    ],
    ids=["memo", "deep", "doubling", "through the memo"],
)
def test_a_pickle_that_would_exhaust_the_unpickler_is_refused(content, message, tmp_path):
    (tmp_path / "log.pkl").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_log(tmp_path / "log.pkl")


_FULL_DISK = """
import resource, sys, torch_ope, minari.dataset.minari_storage
log = torch_ope.load_log(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
for name in ("log.npz", "log.hdf5", "log-v0"):
    try:
        torch_ope.save_log(log, f"{sys.argv[2]}/{name}")
    except torch_ope.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on a file's size")
def test_a_full_disk_is_one_clean_error_in_each_format(cartpole_log, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", _FULL_DISK, cartpole_log, tmp_path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr, done.stdout.count("cannot be written")) == (0, "", 3)
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, short = tmp_path_factory.mktemp("files"), LOG.only(slice(20), "")
    frame = pandas.DataFrame({name: list(array) for name, array in list(to_arrays(short).items())[:6]})
    frame.to_csv(folder / "log.csv")
    frame.to_parquet(folder / "log.parquet")
    save_log(short, folder / "log.npz")
    save_to_pkl(folder / "log.pkl", filled(short, 30))
    return {path: path.read_bytes() for path in sorted(folder.iterdir())}


@given(st.integers(0, 3), st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_a_damaged_file_opens_or_is_named(files, which, place, junk, cut):
    path, content = list(files.items())[which]
    at = int(place * len(content))
    path.write_bytes(content[:at] + junk + (b"" if cut else content[at + len(junk) :]))
    try:
        assert 0 < len(load_log(path)) <= 21
    except InputError as error:
        assert path.name in str(error)

"""Other tools' files, and folders of Parquet parts, give the log that they hold."""

import base64
import json
import pickle
from pathlib import Path
from types import SimpleNamespace

import h5py
import minari
import numpy as np
import pandas
import pyarrow as pa
import pytest
import torch
from gymnasium.spaces import Box, Dict
from helpers import Touch, assert_same_log
from minari.data_collector import EpisodeBuffer
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv

from torch_ope import InputError, evaluate, inspect, load_log

WRITTEN = Path(__file__).parents[1] / "written"
LOG = load_log(WRITTEN.parent / "stored/log_1.npz")
EPISODES = np.split(np.arange(len(LOG)), LOG.first_rows[1:])


def seen(rows):
    return np.append(LOG.observations[rows], LOG.next_observations[rows[-1:]], 0)


@pytest.mark.parametrize("name", ["rllib.json", "imitation", "minari_0.4", "minari_0.4/data/main_data.hdf5"])
def test_files_that_the_tool_itself_wrote(name):
    assert_same_log(load_log(WRITTEN / name), LOG)
    assert ("transitions", "150") in inspect(WRITTEN / name)[0].lines


def batches():
    return [json.loads(line) for line in (WRITTEN / "rllib.json").read_text().splitlines()]


def write_batches(path, lines):
    path.write_text("".join(json.dumps(batch) + "\n" for batch in lines))
    return path


def test_rllibs_folder_of_workers_and_its_batches_of_one_policy(tmp_path):
    lines = [{"type": "MultiAgentBatch", "policy_batches": {"default_policy": each}} for each in batches()]
    write_batches(tmp_path / "output_worker-1_9.json", lines[:4])
    write_batches(tmp_path / "output_worker-1_10.json", lines[4:])
    assert_same_log(log := load_log(tmp_path), LOG)
    assert (log.propensities == 0.5).all()
    lines[3]["policy_batches"]["other"] = batches()[0]
    with pytest.raises(InputError, match="several agents"):
        load_log(write_batches(tmp_path / "two.json", lines))


def test_rllibs_episodes_that_take_turns_with_one_flag(tmp_path):
    lines = [each | {"dones": each.pop("terminateds"), "action_prob": [1.0] * 10} for each in batches()]
    lines = [
        {name: each[name] for name in each if name not in ("terminateds", "truncateds")} for each in lines
    ]
    log = load_log(write_batches(tmp_path / "log.json", lines[::2] + lines[1::2]))
    assert_same_log(log, LOG.only(np.concatenate(EPISODES[::-1]), ""))
    assert log.propensities is None


def test_an_rllib_policys_continuous_actions_are_asked_about(tmp_path):
    lines = [each | {"actions": [[1.5], [-0.5]] * 5, "action_dist_inputs": []} for each in batches()]
    path = write_batches(tmp_path / "log.json", lines)
    with pytest.raises(InputError, match="--actions scaled"):
        evaluate(path, lambda s: torch.zeros(len(s), 1))


def test_rllibs_packed_arrays_are_never_run_and_a_cut_line_is_named(tmp_path):
    trap = pa.compress(pickle.dumps(Touch(tmp_path / "marker")), "lz4", asbytes=True)
    path = write_batches(tmp_path / "log.json", [batches()[0] | {"obs": base64.b64encode(trap).decode()}])
    with pytest.raises(InputError, match=r"log\.json"):
        load_log(path)
    assert not (tmp_path / "marker").exists()
    path.write_bytes((WRITTEN / "rllib.json").read_bytes()[:-50])
    with pytest.raises(InputError, match="line 15 is not whole"):
        load_log(path)


def test_imitations_npz_with_its_pickled_infos_left_alone(tmp_path):
    arrays = {
        "obs": np.concatenate([seen(rows) for rows in EPISODES]),
        "acts": LOG.actions,
        "infos": np.array([Touch(tmp_path / "marker")] * len(LOG)),
        "terminal": LOG.terminated[LOG.ends],
        "indices": LOG.first_rows[1:],
    }
    np.savez_compressed(tmp_path / "rollouts.npz", **arrays, rews=LOG.rewards)
    assert_same_log(load_log(tmp_path / "rollouts.npz"), LOG)
    assert not (tmp_path / "marker").exists()
    with pytest.raises(InputError, match="no rewards"):
        load_log(arrays)


@pytest.mark.parametrize("done_at_every_end", [False, True])
@pytest.mark.parametrize("successors", [False, True])
def test_robomimic_ends_each_demonstration_at_its_first_success(successors, done_at_every_end, tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number, rows in enumerate(EPISODES):
            # A success is followed by a few more steps.
            rows = np.append(rows, rows[-1:].repeat(3 * LOG.terminated[rows[-1]]))
            demo, success = file.create_group(f"data/demo_{8 + number}"), LOG.terminated[rows]
            dones = np.append(success[:-1], success[-1] or done_at_every_end)
            demo.update(actions=LOG.actions[rows], rewards=1.0 * success, dones=1 * dones)
            for name, states in [("obs", LOG.observations), ("next_obs", LOG.next_observations)][
                : 1 + successors
            ]:
                demo.update({f"{name}/cart": states[rows, :2], f"{name}/pole": states[rows, 2:]})
    found = load_log(tmp_path / "demos.hdf5")
    kept = slice(None if successors else -1)
    np.testing.assert_array_equal(found.observations["pole"], LOG.observations[kept, 2:])
    np.testing.assert_array_equal(found.terminated, LOG.terminated[kept])
    going_on = ~found.terminated
    np.testing.assert_array_equal(
        found.next_observations["cart"][going_on], LOG.next_observations[kept, :2][going_on]
    )
    assert load_log(tmp_path / "demos.hdf5", columns={"observations": "p*"}).observations.dtype.names == (
        "pole",
    )


def table():
    columns = {"obs": list(LOG.observations), "next_obs": list(LOG.next_observations), "action": LOG.actions}
    return pandas.DataFrame(columns).assign(
        reward=LOG.rewards, terminated=LOG.terminated, truncated=LOG.truncated
    )


def test_episodes_span_parquet_parts_in_the_order_of_their_numbers(tmp_path):
    for number in range(15):
        table()[10 * number : 10 * number + 10].to_parquet(tmp_path / f"part-{number}.parquet")
    table()[:0].astype({"obs": object}).to_parquet(tmp_path / "part-15.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-0.parquet.crc").write_bytes(b"PAR1")
    assert_same_log(load_log(tmp_path), LOG)
    table().drop(columns="truncated").to_parquet(tmp_path / "part-16.parquet")
    with pytest.raises(InputError, match=r"part-16\.parquet: only some parts have truncated"):
        load_log(tmp_path)


def test_a_parquet_folder_that_is_partitioned_by_a_column(tmp_path):
    table().assign(episode=LOG.episodes, step=np.arange(150)).to_parquet(tmp_path, partition_cols=["action"])
    assert_same_log(load_log(tmp_path), LOG)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", ["hdf5", "arrow"])
def test_minaris_actions_that_are_matrices(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    actions = np.random.default_rng(0).random((len(LOG), 2, 3), np.float32)
    buffers = [
        EpisodeBuffer(
            observations=seen(rows),
            actions=actions[rows],
            rewards=LOG.rewards[rows],
            terminations=LOG.terminated[rows],
            truncations=LOG.truncated[rows],
        )
        for rows in EPISODES
    ]
    spaces = {"observation_space": LOG.spaces.observation, "action_space": Box(0, 1, (2, 3))}
    minari.create_dataset_from_buffers("matrices-v0", buffers, data_format=layout, **spaces)
    np.testing.assert_array_equal(load_log("matrices-v0").actions, actions, strict=True)


@pytest.mark.parametrize("size", [1000, 220])
def test_hers_buffer_holds_real_steps_towards_the_goals_that_were_set(size, tmp_path):
    env = make_vec_env(lambda: BitFlippingEnv(3, continuous=True, max_steps=5), 2, seed=0)
    model = SAC(
        "MultiInputPolicy",
        env,
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"copy_info_dict": True},
        learning_starts=10**6,
        buffer_size=size,
    )
    model.learn(400).save_replay_buffer(tmp_path / "buffer")
    assert_same_log(log := load_log(tmp_path / "buffer.pkl"), load_log(model.replay_buffer))
    assert min(size, 400) - 10 <= len(log) <= 400 and isinstance(log.spaces.observation, Dict)
    now, following = log.observations, log.next_observations
    np.testing.assert_array_equal(following["observation"], (now["observation"] + (log.actions > 0)) % 2)
    reached = (following["achieved_goal"] == following["desired_goal"]).all(1)
    np.testing.assert_array_equal(log.rewards, reached - 1.0)
    np.testing.assert_array_equal(log.terminated, reached)


@pytest.mark.parametrize("under_way", [0, 7])
def test_hers_ring_of_episodes_from_before_1_8(under_way, tmp_path):
    """Its slots hold episodes 2, 3 and 1, or of that last only the first steps."""
    slots = [EPISODES[2], EPISODES[3], EPISODES[1]]
    columns = {
        "action": LOG.actions[:, None],
        "reward": LOG.rewards[:, None],
        "done": LOG.terminated[:, None],
    }
    for prefix, states in (("", LOG.observations[:, None]), ("next_", LOG.next_observations[:, None])):
        columns |= {f"{prefix}{key}_goal": states[..., :1] for key in ("achieved", "desired")}
        columns["next_obs" if prefix else "observation"] = states
    goal = Box(-5, 5, (1,))
    buffer = SimpleNamespace(
        _buffer={name: np.float32([x[np.resize(rows, 60)] for rows in slots]) for name, x in columns.items()},
        episode_lengths=np.array(list(map(len, slots))),
        pos=2,
        current_idx=under_way,
        online_sampling=True,
        dones=np.zeros((180, 1)),
        observation_space=Dict(observation=LOG.spaces.observation, achieved_goal=goal, desired_goal=goal),
        action_space=LOG.spaces.action,
    )
    (tmp_path / "buffer.pkl").write_bytes(pickle.dumps(buffer))
    rows = np.concatenate([*EPISODES[2:], EPISODES[1][:under_way]] if under_way else EPISODES[1:])
    found = load_log(tmp_path / "buffer.pkl")
    np.testing.assert_array_equal(found.next_observations["observation"], LOG.next_observations[rows])
    np.testing.assert_array_equal(found.terminated, LOG.terminated[rows])
    assert len(found.starts) == 3

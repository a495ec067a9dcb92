"""Folders as training leaves them: their order, names and normalisers."""

import pickle
import shutil
from collections import OrderedDict
from pathlib import PureWindowsPath

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from stable_baselines3 import A2C, DQN
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from torch_ope import InputError, check, evaluate, load_policies
from torch_ope.data import inert_pickle
from torch_ope.policies.runs import distinguishing_parts


def train(folder, algorithm=A2C, env_id="CartPole-v1", **normalize):
    env = VecNormalize(make_vec_env(env_id, 2, seed=0), **normalize)
    model = algorithm("MlpPolicy", env, seed=0, device="cpu")
    model.learn(120, CheckpointCallback(20, str(folder), save_vecnormalize=True))
    return model, env


@pytest.fixture
def run(tmp_path):
    train(tmp_path / "run")
    return tmp_path / "run"


def test_checkpoints_stand_in_step_order_each_with_its_normaliser(run):
    (run / "._rl_model_40_steps.zip").write_bytes(b"macOS metadata")
    targets = load_policies(run)
    assert [target.step for target in targets] == [40, 80, 120]
    for target in targets:
        saved = pickle.loads((run / f"rl_model_vecnormalize_{target.step}_steps.pkl").read_bytes())
        np.testing.assert_array_equal(target.policy.normalizer.mean, saved.obs_rms.mean)


def test_a_final_model_is_paired_by_its_step(tmp_path):
    model, env = train(tmp_path)
    model.learn(40, reset_num_timesteps=False).save(tmp_path / "final")
    with pytest.raises(InputError, match=r"final\.zip.*unclear"):
        load_policies(tmp_path)
    env.save(tmp_path / "env.pkl")
    last = load_policies(tmp_path)[-1]
    assert (last.name, last.step, last.normalizer) == ("final", 160, str(tmp_path / "env.pkl"))


@pytest.mark.parametrize("algorithm", [A2C, DQN])
def test_a_neighbours_normaliser_is_never_borrowed(tmp_path, algorithm):
    train(tmp_path, algorithm)
    (tmp_path / "rl_model_vecnormalize_80_steps.pkl").unlink()
    with pytest.raises(InputError, match=r"rl_model_vecnormalize_80_steps\.pkl, is missing"):
        load_policies(tmp_path)


@pytest.mark.parametrize(("algorithm", "env_id"), [(A2C, "CartPole-v1"), (DQN, "MountainCar-v0")])
def test_a_checkpoint_parted_from_its_normaliser_is_refused(tmp_path, algorithm, env_id):
    train(tmp_path / "run", algorithm, env_id)
    (tmp_path / "far/away").mkdir(parents=True)
    alone = shutil.copy(tmp_path / "run" / "rl_model_80_steps.zip", tmp_path / "far/away")
    with pytest.raises(InputError, match="trained with VecNormalize"):
        load_policies(alone)
    assert load_policies(alone, normalizer="none")[0].normalizer is None
    stats = str(tmp_path / "run" / "rl_model_vecnormalize_80_steps.pkl")
    assert load_policies(alone, normalizer=stats)[0].normalizer == stats


def test_normalised_rewards_leave_observations_alone(tmp_path):
    train(tmp_path, norm_obs=False)
    assert all(not list(target.policy.normalizer.buffers()) for target in load_policies(tmp_path))


def test_a_cut_or_foreign_normaliser_is_named(run, tmp_path):
    train(tmp_path / "other", env_id="Pendulum-v1")
    with pytest.raises(InputError, match=r"normaliser has shape \(3,\)"):
        load_policies(run, normalizer=tmp_path / "other" / "rl_model_vecnormalize_40_steps.pkl")
    stats = run / "rl_model_vecnormalize_40_steps.pkl"
    stats.write_bytes(stats.read_bytes()[:300])
    with pytest.raises(InputError, match=r"vecnormalize_40_steps\.pkl: cannot be read"):
        load_policies(run)


def zoo_folder(run, **config):
    folder = run.parent / "CartPole-v1_1"
    (folder / "CartPole-v1").mkdir(parents=True, exist_ok=True)
    shutil.copy(run / "rl_model_120_steps.zip", folder / "CartPole-v1.zip")
    shutil.copy(run / "rl_model_40_steps.zip", folder)
    shutil.copy(run / "rl_model_vecnormalize_120_steps.pkl", folder / "CartPole-v1" / "vecnormalize.pkl")
    (folder / "CartPole-v1" / "config.yml").write_text(yaml.dump(OrderedDict(policy="MlpPolicy", **config)))
    return folder


def test_rl_zoo_folders(run):
    folder = zoo_folder(run, normalize=True, frame_stack=None)
    early, final = load_policies(folder)
    assert early.normalizer == final.normalizer == str(folder / "CartPole-v1" / "vecnormalize.pkl")
    assert early.notes and not final.notes and final.spaces.env == "CartPole-v1"
    (folder / "CartPole-v1" / "vecnormalize.pkl").unlink()
    with pytest.raises(InputError, match=r"vecnormalize\.pkl, is missing"):
        load_policies(folder)
    folder = zoo_folder(run, normalize="{'norm_obs': False, 'norm_reward': True}")
    assert load_policies(folder)[0].normalizer is None


@pytest.mark.parametrize(
    "config", [{"vec_env_wrapper": "a.Wrapper"}, {"env_wrapper": [{"a.Wrapper": {"n": 2}}]}]
)
def test_other_rl_zoo_wrappers_are_refused(run, config):
    with pytest.raises(InputError, match=next(iter(config))):
        load_policies(zoo_folder(run, **config))


def test_names_are_distinct(run):
    shutil.copytree(run, run.with_name("other"))
    one = run / "rl_model_40_steps.zip"
    entries = [
        one,
        run.with_name("other") / one.name,
        {"path": one, "epsilon": 0.5},
        {"path": run, "name": "x"},
    ]
    assert [
        target.name for target in load_policies([*entries, {"path": one, "name": "x/rl_model_40_steps"}])
    ] == [
        "run/rl_model_40_steps",
        "other/rl_model_40_steps",
        "run/rl_model_40_steps epsilon=0.5",
        "x/rl_model_40_steps",
        "x/rl_model_80_steps",
        "x/rl_model_120_steps",
        "x/rl_model_40_steps #2",
    ]


def test_runs_that_share_some_names_are_each_named_in_full(run):
    other = shutil.copytree(run, run.with_name("other"))
    (other / "rl_model_40_steps.zip").unlink()
    names = [target.name for target in load_policies([run, other])]
    assert [name.partition("/")[0] for name in names] == ["run"] * 3 + ["other"] * 2


def test_runs_on_two_windows_drives():
    folders = [PureWindowsPath("C:/runs/a"), PureWindowsPath("D:/runs/a")]
    assert distinguishing_parts(folders[1], folders) == ["D", "runs", "a"]


def test_numbers_may_be_text(checkpoint):
    (target,) = load_policies({"path": checkpoint, "epsilon": "5e-1", "step": "7"})
    assert (target.epsilon, target.step) == (0.5, 7)
    with pytest.raises(InputError, match="not a number"):
        load_policies({"path": checkpoint, "epsilon": "half"})


def test_a_check_finds_a_policy_without_the_words_on_how_it_acts(checkpoint, cartpole_log):
    policies = [checkpoint, checkpoint.with_name("rl_model_2048_steps.zip")]
    results = evaluate(cartpole_log, policies, features=lambda s: s, stochastic=True)
    assert check(results, checkpoint.stem, baseline="rl_model_2048_steps").candidate == results[0].name


def test_a_folder_of_runs_points_to_one(run):
    with pytest.raises(InputError, match=r"no \.zip checkpoints.*such as .*run"):
        load_policies(run.parent)


@given(
    npst.arrays(npst.floating_dtypes() | npst.integer_dtypes(), npst.array_shapes()),
    st.integers(3, 5),
    st.booleans(),
)
def test_inert_pickle_reads_what_numpy_wrote(array, protocol, transposed):
    for value in (array.T if transposed else array, array.flat[0]):
        np.testing.assert_array_equal(
            inert_pickle.numbers(inert_pickle.loads(pickle.dumps(value, protocol))), value
        )


def test_inert_pickle_refuses_object_arrays():
    with pytest.raises(ValueError, match="object"):
        inert_pickle.numbers(inert_pickle.loads(pickle.dumps(np.array([None]))))

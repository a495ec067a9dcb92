"""Logs that are larger than their sample, or than memory. The limits are lowered so that small ones are."""

import tracemalloc
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from helpers import assert_same_log, constant, linear_system_log, linear_system_value
from hypothesis import given
from hypothesis import strategies as st

import torch_ope
from torch_ope import InputError, evaluate
from torch_ope.data import streaming
from torch_ope.data.blocks import sampled_blocks
from torch_ope.data.formats.named_arrays import to_arrays
from torch_ope.data.sources import read_log
from torch_ope.data.streaming import STREAMED
from torch_ope.demo import RUN
from torch_ope.features.learning import experience
from torch_ope.options.logs import LogOptions
from torch_ope.rows import feature_rows as rows
from torch_ope.rows import neighbours

pytestmark = pytest.mark.usefixtures("brief_training")


def joint(s, a):
    return torch.cat([s, a, a**2], 1)


@pytest.fixture
def sample_of(monkeypatch):
    def limit(blocks):
        for module in (neighbours, rows):
            monkeypatch.setattr(module, "SAMPLE_BLOCKS", blocks)

    return limit


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setattr(streaming, "LARGEST_HELD", 1000)
    monkeypatch.setattr(streaming, "_BATCH_BYTES", 2**16)


@pytest.mark.parametrize("span", [{"gamma": 0.9}, {"horizon": 12}])
@pytest.mark.parametrize("shape", [(10_000, 20), (1, 200_000)])
def test_one_pass_gives_the_value_and_noise_of_several(sample_of, span, shape):
    log, found = linear_system_log(*shape), []
    for blocks in (1000, 3):
        sample_of(blocks)
        found += evaluate(log, constant(0.5), features=joint, reweight=False, **span)
    whole, sampled = found
    assert sampled.value == pytest.approx(whole.value, rel=1e-4)
    assert sampled.bound.tight == pytest.approx(whole.bound.tight, rel=1e-4)
    assert sampled.diagnostics.effective_episodes == pytest.approx(whole.diagnostics.effective_episodes)
    assert np.ptp(sampled.interval) == pytest.approx(np.ptp(whole.interval), rel=0.35)


def test_intervals_from_groups_of_episodes_are_as_wide_as_the_errors(sample_of):
    sample_of(2)
    logs, truth = (
        (linear_system_log(4000, 20, seed) for seed in range(50)),
        linear_system_value(0.5, 0.25, 0.9),
    )
    results = [evaluate(log, constant(0.5), features=joint, gamma=0.9)[0] for log in logs]
    scores = [(result.value - truth) / (np.ptp(result.interval) / 2 / 1.96) for result in results]
    assert np.sqrt(np.mean(np.square(scores))) == pytest.approx(1, abs=0.3)


def test_a_rare_reward_outside_the_sample_widens_the_interval(sample_of):
    sample_of(2)
    log = linear_system_log(4000, 20)
    assert 0 not in sampled_blocks(log, 2)
    lucky = replace(log, rewards=log.rewards + 1e4 * (np.arange(len(log)) == 5))
    plain, found = (evaluate(each, constant(0.5), features=joint, gamma=0.9)[0] for each in (log, lucky))
    assert abs(found.value - plain.value) > np.ptp(plain.interval)
    assert found.interval[0] < plain.value < found.interval[1]


def test_each_state_goes_through_the_network_about_once(cartpole_log, sample_of):
    sample_of(1)
    seen = []
    evaluate(cartpole_log, RUN, stochastic=True, features=lambda s: seen.append(len(s)) or s)
    # Of 12,000 transitions and eight policies. The axes take a tenth.
    assert sum(seen) < 1.25 * 12_000


def test_action_blocks_equal_the_same_features_written_out(cartpole_log, checkpoint):
    def written_out(s, a):
        return torch.cat([s * (a == action)[:, None] for action in (0, 1)], 1)

    job = {"stochastic": True, "reweight": False, "gamma": 0.9}
    blocks, dense = (
        evaluate(cartpole_log, checkpoint, features=f, **job)[0] for f in (lambda s: s, written_out)
    )
    assert blocks.value == pytest.approx(dense.value, rel=1e-4)
    assert blocks.diagnostics.sampling_error == pytest.approx(dense.diagnostics.sampling_error, rel=1e-2)


@given(st.lists(st.integers(-300, 299), max_size=40), st.integers(1, 299), st.sampled_from([1, 3000]))
def test_a_stored_column_indexes_as_an_array_does(index, cut, width):
    array, index = np.arange(300.0 * width).reshape(300, width), np.array(index, int)
    stored = streaming.joined([streaming.on_disk(array[:cut], None), array[cut:]])
    for rows_ in (index, slice(cut, None, 7), cut, array[:, 0] % 7 == 0):
        np.testing.assert_array_equal(stored[rows_], array[rows_])
    np.testing.assert_array_equal(streaming.picked(stored, np.append(index, 0))[:-1], array[index])


def written(kind, log, folder):
    arrays = to_arrays(log)
    if kind in ("npy", "memmap"):
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
        return folder if kind == "npy" else {name: np.load(folder / f"{name}.npy", "r") for name in arrays}
    if kind == "gzip without successors":
        with h5py.File(folder / "log.hdf5", "w") as file:
            for name in ("observations", "actions", "rewards", "terminals", "timeouts"):
                file.create_dataset(name, data=arrays[name], compression="gzip")
        return folder / "log.hdf5"
    torch_ope.save_log(log, path := folder / ("log-v0" if kind == "minari" else "log.hdf5"))
    return [path, path] if kind == "two files" else path


@pytest.mark.parametrize("kind", ["hdf5", "gzip without successors", "minari", "npy", "memmap", "two files"])
def test_a_streamed_log_trains_and_evaluates_as_one_in_memory(kind, tmp_path, request, monkeypatch):
    data = written(kind, linear_system_log(100, 60), tmp_path)
    held, expected = torch_ope.load_log(data), evaluate(data, constant(0.5), gamma=0.9)[0]
    request.getfixturevalue("streams")
    monkeypatch.setattr(experience, "_RESIDENT_BYTES", 0)
    assert all(isinstance(getattr(read_log(data, LogOptions(), None), n), streaming.Stored) for n in STREAMED)
    assert_same_log(torch_ope.load_log(data), held)
    assert evaluate(data, constant(0.5), gamma=0.9)[0] == expected


@pytest.mark.parametrize("name", ["log.hdf5", "log-v0"])
def test_images_in_a_dict_are_never_all_in_memory(name, streams, tmp_path, sample_of):
    sample_of(1)
    log = linear_system_log(200, 500)
    seen, following = (
        {"image": np.broadcast_to((20 * x[..., None] + 99).astype(np.uint8), (len(x), 40, 40)), "x": x}
        for x in (log.observations, log.next_observations)
    )
    torch_ope.save_log(replace(log, observations=seen, next_observations=following), tmp_path / name)
    tracemalloc.start()
    (found,) = evaluate(
        tmp_path / name, lambda s: 0 * s["x"] + 0.5, features=lambda s, a: joint(s["x"], a), gamma=0.9
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.03)
    # Of 320 MB.
    assert peak < 80e6


def test_a_fault_on_disk_is_named_by_its_row(streams, tmp_path):
    torch_ope.save_log(linear_system_log(1000, 20), tmp_path / "log.hdf5")
    with h5py.File(tmp_path / "log.hdf5", "a") as file:
        file["next_observations"][17_001] = np.nan
    with pytest.raises(InputError, match=r"log.hdf5: 'next_observations' is NaN or infinite at row 17001"):
        evaluate(tmp_path / "log.hdf5", constant(0.5))


def test_training_on_some_blocks_of_a_log(monkeypatch):
    monkeypatch.setattr(experience, "_MOST_BLOCKS", 3)
    (result,) = evaluate(linear_system_log(3000, 20), constant(0.5), gamma=0.9)
    assert result.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.1)

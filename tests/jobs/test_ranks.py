"""Two Gloo ranks on loopback, against one process."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import constant, linear_system_log, linear_system_value

import torch_ope
from torch_ope.demo import ENV, RUN

ROOT = Path(__file__).parents[2]
SETTINGS = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run(*command):
    return subprocess.run(
        [sys.executable, *map(str, command)], env=SETTINGS, capture_output=True, text=True, timeout=240
    )


def torchrun(*command):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return run("-m", "torch.distributed.run", "--nproc-per-node", 2, *place, *command)


def by_hand(script, folder):
    """With no launcher to stop the survivors, as on two machines. Gives each rank's status and errors."""
    group = SETTINGS | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    started = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=group | {"RANK": rank},
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    return [(rank.communicate(timeout=240)[1], rank.returncode)[::-1] for rank in started]


def test_two_ranks_give_the_result_of_one_process(tmp_path):
    # More than the sample, so that both kinds of block are shared out.
    torch_ope.collect(ENV, RUN, 130_000, stochastic=True, num_envs=32, out=tmp_path / "log.hdf5")
    job = [ROOT / "evaluate.py", "--data", tmp_path / "log.hdf5", "--policies", *sorted(RUN.iterdir())[2:5]]
    job += ["--stochastic", "--features", "agent", "--device", "cpu", "--out"]
    alone, shared = run(*job, tmp_path / "alone"), torchrun(*job, tmp_path / "shared")
    assert (alone.returncode, shared.returncode) == (0, 0), shared.stderr
    assert shared.stdout.count("Wrote ") == 1
    for ours, theirs in zip(
        *(torch_ope.load_results(tmp_path / n) for n in ("shared", "alone")), strict=True
    ):
        numbers = [(r.value, *r.interval, r.chi2, r.diagnostics.sampling_error) for r in (ours, theirs)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-6)
        assert ours.trust == theirs.trust


def test_two_ranks_train_one_network_and_only_the_first_writes(tmp_path):
    script = """
import os, torch_ope
from helpers import constant, linear_system_log
with torch_ope.distributed("cpu"):
    job = linear_system_log(300), constant(0.5)
    found = torch_ope.train(*job, gamma=0.9, effort="fast", device="cpu", out="out" + os.environ["RANK"])
    value = torch_ope.evaluate(*job, gamma=0.9, features=found, device="cpu")[0].value
torch_ope.save_features(found, os.environ["RANK"] + ".safetensors")
open(os.environ["RANK"] + ".txt", "w").write(str(value))
"""
    assert by_hand(script, tmp_path) == [(0, ""), (0, "")]
    assert not (tmp_path / "out1").exists()
    first, second = (torch_ope.load_features(tmp_path / name).weights for name in ("out0", "1.safetensors"))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    (alone,) = torch_ope.evaluate(
        linear_system_log(300), constant(0.5), gamma=0.9, features=tmp_path / "out0"
    )
    assert float((tmp_path / "1.txt").read_text()) == pytest.approx(alone.value, rel=1e-2)
    assert alone.value == pytest.approx(linear_system_value(0.5, 0.25, 0.9), rel=0.1)


def test_two_ranks_resume_to_the_same_file(tmp_path):
    script = """
import contextlib, torch_ope
from unittest.mock import patch
from helpers import constant, linear_system_log
from torch_ope.training.optimizer import WhitenedAdam
begin = WhitenedAdam.begin
def interrupted(optimizer, count, pace):
    if count == 30:
        raise KeyboardInterrupt
    return begin(optimizer, count, pace)
job, effort = (linear_system_log(), constant(0.5)), torch_ope.Tuning(rounds=20, model_rounds=40)
with torch_ope.distributed("cpu"):
    torch_ope.train(*job, effort=effort, device="cpu", out="whole")
    with patch.object(WhitenedAdam, "begin", interrupted), contextlib.suppress(KeyboardInterrupt):
        torch_ope.train(*job, effort=effort, device="cpu", out="broken")
    torch_ope.train(*job, effort=effort, device="cpu", out="broken")
"""
    assert by_hand(script, tmp_path) == [(0, ""), (0, "")]
    whole, broken = (tmp_path / name / "features.safetensors" for name in ("whole", "broken"))
    assert whole.read_bytes() == broken.read_bytes()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("passes._Tally.sums = lambda *_: os._exit(9)", "another rank failed"),
        ("words += ['--gamma', '0.5']", "different logs, policies or options"),
    ],
)
def test_a_faulty_rank_ends_the_job_with_no_result(fault, message, cartpole_log, checkpoint, tmp_path):
    script = f"""
import os, sys
from torch_ope.cli.main import main
from torch_ope.rows import passes
words = ["evaluate", "--data", {str(cartpole_log)!r}, "--policies", {str(checkpoint)!r}, "--out", "out"]
if os.environ["RANK"] == "1":
    {fault}
sys.exit(main([*words, "--features", "agent", "--device", "cpu"]))
"""
    (status, errors), (other, _) = by_hand(script, tmp_path)
    assert status == 2 and other != 0 and message in errors and "Traceback" not in errors
    assert not (tmp_path / "out").exists()


def test_a_group_that_was_opened_with_no_backend_serves(tmp_path):
    script = """
import torch, torch_ope
from torch_ope import ranks
torch.distributed.init_process_group()
with torch_ope.distributed():
    assert ranks.largest(ranks.rank()) == 1
"""
    assert [status for status, _ in by_hand(script, tmp_path)] == [0, 0]

"""The commands, as users type them."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_ope
from torch_ope.cli.main import main

pytestmark = pytest.mark.usefixtures("brief_training")

ROOT = Path(__file__).parents[2]


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_flags_and_a_config_file_equal_the_python_api(checkpoint, tmp_path, capsys):
    log = tmp_path / "log.hdf5"
    assert (
        run(
            "collect",
            "--env",
            "CartPole-v1",
            "--policies",
            checkpoint,
            "--stochastic",
            "--steps",
            3000,
            "--out",
            log,
        )
        == 0
    )
    entry = {"path": checkpoint, "name": "7", "epsilon": 0.1}
    expected = torch_ope.evaluate(log, [checkpoint, entry], horizon=50, ridge=1e-3, stochastic=True)

    inline = f"{{path: {checkpoint}, name: 7, epsilon: 1e-1}}"
    flags = (
        "--data",
        log,
        "--policies",
        checkpoint,
        inline,
        "--horizon",
        50,
        "--ridge",
        "1e-3",
        "--stochastic",
    )
    assert run("evaluate", *flags, "--out", tmp_path / "flags") == 0
    config = f"data: {log}\npolicies:\n- {checkpoint}\n- {inline}\n"
    config += "horizon: 9\nridge: 1e-3\nstochastic: True\nseed:\n"
    (tmp_path / "job.yaml").write_text(config, encoding="utf-8-sig", newline="\r\n")
    assert (
        run("evaluate", "--config", tmp_path / "job.yaml", "--horizon", 50, "--out", tmp_path / "yaml") == 0
    )
    assert torch_ope.load_results(tmp_path / "flags") == torch_ope.load_results(tmp_path / "yaml") == expected
    assert "episode return over 50 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data missing.npz", "missing.npz: no such file"),
        ("--data job.yaml", "not a log's format"),
        ("--policies missing.zip", "missing.zip: no such file"),
        ("--policies job.yaml", "job.yaml: it is in no known format"),
        ("--policies '{path: a.zip, epsilo: 1}'", "'epsilo' is not an option"),
        ("--config job.yaml", "gama"),
        ("--config binary.yaml", "binary.yaml"),
        ("--policies '{path: a'", "must be YAML"),
        ("--gamma 2", "--gamma: 2.0 is out of range"),
        ("--horizon 0", "--horizon: 0 is out of range"),
        ("--device tpu", "--device: 'tpu' is not available"),
        ("--features best", "'best' is not a feature map"),
        ("--env Nowhere-v0", "Nowhere-v0: Gymnasium cannot make"),
        ("--env Pendulum-v1", "does not match Pendulum-v1"),
        ("--env Blackjack-v1", "does not match Blackjack"),
        ("--out job.yaml/results", "job.yaml: this is a file"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_nothing(
    cartpole_log, checkpoint, tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text("gama: 0.9\n")
    Path("binary.yaml").write_bytes(b"\xff\xfe\x00\x81")
    assert (
        run(
            "evaluate",
            "--data",
            cartpole_log,
            "--policies",
            checkpoint,
            "--out",
            "out",
            *shlex.split(arguments),
        )
        == 2
    )
    output = capsys.readouterr()
    assert re.search(message, output.err) and not output.out
    assert not Path("out").exists()


def test_help_does_not_load_torch():
    code = """
import atexit, runpy, sys
atexit.register(lambda: print("torch" in sys.modules))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
    command = [sys.executable, "-c", code, ROOT / "evaluate.py", "--help"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "--rollouts" in output and output.endswith("False\n")


def test_the_demo_runs_from_a_built_package_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "torch_ope", source / "torch_ope", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, source], check=True)
    subprocess.run(
        [site / "bin" / "torch-ope", "demo"], cwd=tmp_path, env={"PYTHONPATH": str(site)}, check=True
    )
    results = torch_ope.load_results(tmp_path / "out" / "demo")
    assert len(results) == 8 and all(Path(policy.path).is_relative_to(site) for policy in results)
    assert sum(abs(policy.value - policy.truth.value) for policy in results) / 8 < 8


def test_a_config_may_name_one_run_without_a_list(checkpoint, tmp_path):
    (tmp_path / "job.yaml").write_text(f"env: CartPole-v1\npolicies: {checkpoint}\nsteps: 50\n")
    assert run("collect", "--config", tmp_path / "job.yaml", "--out", tmp_path / "log.npz") == 0
    assert len(torch_ope.load_log(tmp_path / "log.npz")) == 50


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ("collect --env CartPole-v1 --policies RUN --steps 50 --out FILE", "log.npz"),
        ("inspect LOG --states FILE", "states.npz"),
        ("evaluate --data LOG --policies RUN --features observations --out OUT", "results.json"),
        ("compare --data LOG --policies RUN --features observations --out OUT", "comparison.csv"),
        ("train --data LOG --policies RUN --out OUT", "features.safetensors"),
    ],
)
def test_a_file_is_replaced_only_when_asked(
    words, name, cartpole_log, checkpoint, tmp_path, capsys, brief_training
):
    places = {"LOG": cartpole_log, "RUN": checkpoint, "OUT": tmp_path, "FILE": tmp_path / name}
    command = [str(places.get(word, word)) for word in words.split()]
    (tmp_path / name).write_bytes(b"theirs")
    assert main(command) == 2 and "--overwrite" in capsys.readouterr().err
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"theirs"]
    assert main([*command, "--overwrite"]) == 0 and (tmp_path / name).read_bytes() != b"theirs"

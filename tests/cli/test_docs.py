"""The examples in the manual and in `configs/` run."""

import re
import shlex
from pathlib import Path

import pytest

import torch_ope
from torch_ope.cli.arguments import build_parser
from torch_ope.cli.main import main

pytestmark = pytest.mark.usefixtures("brief_training")

ROOT = Path(__file__).parents[2]


PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def text(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in text(page)], ids=lambda p: p.stem)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", text(page), re.DOTALL):
        exec(example, scope)
    assert scope["rates"].upper > 0 if page.stem == "theory" else scope["results"].ranked[0].value > 0


def test_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("torch_ope").symlink_to(ROOT / "torch_ope")
    Path("configs").symlink_to(ROOT / "configs")
    for config in sorted(ROOT.glob("configs/*")):
        command = text(config).splitlines()[0].partition("torch-ope ")[2].split()
        smaller = ["--steps", "8000"] * ("steps:" in text(config))
        smaller += ["--rollouts", "2"] * ("rollouts:" in text(config))
        assert command[-1].endswith(config.name) and main(command + smaller) == 0
    assert torch_ope.load_results("out/cartpole")["final-exploring"].epsilon == 0.5
    assert len(torch_ope.load_results("out/cartpole-watched")) == 8


def test_each_command_in_the_manual_parses():
    lines = [line for page in PAGES for line in text(page).splitlines() if line.startswith("torch-ope ")]
    assert all(build_parser().parse_args(shlex.split(line, comments=True)[1:]).command for line in lines)


@pytest.mark.parametrize("command", ["demo", "inspect", "collect", "train", "evaluate", "compare", "check"])
def test_every_flag_is_in_the_reference(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"^  (--\w+)", capsys.readouterr().out, re.MULTILINE)) - {"--print_config"}
    assert flags and flags <= set(re.findall(r"--\w+", text(ROOT / "docs" / "cli.md")))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text(page)):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", text(target), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_documented():
    manual = "".join(
        (ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("python.md", "theory.md")
    )
    assert [name for name in torch_ope.__all__ if not getattr(torch_ope, name) or name not in manual] == []

import pytest
import torch
from hypothesis import settings

import torch_ope
from torch_ope.demo import ENV, RUN
from torch_ope.tuning import EFFORTS, Tuning

BRIEF = Tuning(
    widths=(48, 48),
    rounds=140,
    rounds_beside_model=(1.0, 1.0),
    width_beside_model=1.0,
    members=2,
    model_widths=(40, 40, 40),
    model_rounds=123,
    imagined_rows=6000,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="module")
def on_the_cpu(request):
    """Tests assume the CPU, also in the processes that they start. Only test_cuda.py sees a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.name != "test_cuda.py":
            patch.setattr(torch.cuda, "is_available", lambda: False)
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session")
def checkpoint():
    return RUN / "rl_model_8192_steps.zip"


@pytest.fixture(scope="session")
def cartpole_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "cartpole.npz"
    torch_ope.collect(ENV, RUN, 12_000, stochastic=True, out=path, device="cpu")
    return path


@pytest.fixture
def brief_training(monkeypatch):
    """The usual efforts, cut to about a second."""
    for effort in ("fast", "default"):
        monkeypatch.setitem(EFFORTS, effort, BRIEF)

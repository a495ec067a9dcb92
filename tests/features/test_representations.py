"""Each kind of feature map, against exact values or its own definition."""

import numpy as np
import pytest
import torch
from helpers import Table, constant, linear_system_log, linear_system_value
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import PPO, SAC

import torch_ope
from torch_ope import InputError
from torch_ope.demo import RUN
from torch_ope.features import classical
from torch_ope.features.representation import parse
from torch_ope.policies.stacked import StackedPolicies

EXACT = linear_system_value(0.5, 0.25, 0.9)


@pytest.fixture(scope="module")
def linear_log():
    return linear_system_log(episodes=1000)


def one(log, policy, features, **options):
    return torch_ope.evaluate(log, policy, features=features, **options)[0]


@pytest.mark.parametrize(
    ("features", "columns", "tolerance"),
    [
        ("observations", 5, 0.03),
        ("pca:1", 5, 0.03),
        ("polynomial:3", 9, 0.03),
        ("fourier:8", None, 0.05),
        ("tiles:64", None, 0.1),
        ("pca:2:fourier+polynomial", 7, 0.2),
        (("observations", lambda s, a: a**3), 6, 0.03),
    ],
)
def test_each_recovers_an_exact_value(linear_log, features, columns, tolerance):
    found = one(linear_log, constant(0.5), features, gamma=0.9)
    assert found.value == pytest.approx(EXACT, rel=tolerance)
    assert columns in (None, found.diagnostics.features)


def test_learned_parts_are_trained_as_named(linear_log, brief_training, tmp_path):
    results = torch_ope.evaluate(
        linear_log, constant(0.5), features="learned:td+bcrl:200+polynomial", gamma=0.9, out=tmp_path
    )
    assert results[0].value == pytest.approx(EXACT, rel=0.1) and results[0].ridge >= 1e-4
    saved = torch_ope.load_features(tmp_path / "learned")
    assert saved.architecture.widths[-1] == 200 and saved.training["objective"] == "td+bcrl"
    assert (
        one(linear_log, constant(0.5), f"pca:6:{tmp_path / 'learned'}", gamma=0.9).diagnostics.features == 7
    )


def test_fourier_features_approximate_the_gaussian_kernel():
    torch.manual_seed(0)
    x = torch.randn(60, 3)
    phi, width = classical.fourier(x, 16_000)(x), torch.pdist(x).median() / 2
    kernel = torch.exp(-((torch.cdist(x, x) / width) ** 2) / 2)
    torch.testing.assert_close(2 * phi @ phi.T / 16_000, kernel, atol=0.04, rtol=0)


def test_polynomials_are_every_product():
    x = torch.tensor([[2.0, 3.0]])
    assert sorted(classical.polynomial(x, 3)(x)[0].tolist()) == [2, 3, 4, 6, 8, 9, 12, 18, 27]


@given(st.integers(1, 40), st.integers(1, 600))
def test_each_row_is_in_one_tile_of_each_tiling(inputs, size):
    torch.manual_seed(0)
    sample = torch.randn(200, inputs)
    phi = classical.tiles(sample, size)(torch.cat([sample, 1e9 * sample[:5]]))
    assert phi.shape[1] <= size and set(phi.unique().tolist()) <= {0, 1} and len(phi.sum(1).unique()) == 1


def test_an_agents_layers_are_its_own_modules(cartpole_log, checkpoint):
    other = RUN / "rl_model_16384_steps.zip"
    own, lender = (
        torch_ope.load_policies(path)[0].policy.agent.mlp_extractor for path in (checkpoint, other)
    )
    for name, network in {
        "actor": own.policy_net,
        f"agent@{other}": lender.value_net,
        f"agent:mlp_extractor.policy_net.1@{other}": lender.policy_net[:2],
    }.items():
        found, wanted = (
            one(cartpole_log, checkpoint, features, stochastic=True, reweight=False, ridge=1e-9).value
            for features in (name, network)
        )
        assert found == pytest.approx(wanted, rel=0.01)


def test_the_actor_of_an_agent_whose_critic_sees_actions():
    model = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": {"pi": [7], "qf": [9]}}, seed=0)
    log = torch_ope.collect("Pendulum-v1", model, 2000, stochastic=True)
    widths = [one(log, model, name, gamma=0.5).diagnostics.features for name in ("agent", "actor")]
    assert widths[0] <= 1 + 9 and 1 + 9 < widths[1] <= 1 + 7 + 2 + 7


def test_an_untrained_copy_follows_the_seed_and_not_the_weights(cartpole_log, checkpoint):
    def value(lender, seed=0):
        features = f"untrained@{RUN / f'rl_model_{lender}_steps.zip'}"
        return one(cartpole_log, checkpoint, features, stochastic=True, seed=seed).value

    assert value(2048) == value(16384) != value(2048, seed=1)


def test_an_agent_that_keeps_its_last_noise_can_be_copied(brief_training):
    models = [PPO("MlpPolicy", "Pendulum-v1", use_sde=True, seed=seed) for seed in (0, 1)]
    log = torch_ope.collect("Pendulum-v1", models[0], 2000, epsilon=0.5)
    values = [one(log, models[0], "untrained", gamma=0.5).value]
    values.append(one(log, models[0], "learned", gamma=0.5, encoder="agent").value)
    assert values[0] == pytest.approx(values[1], rel=0.1)
    assert StackedPolicies(torch_ope.load_policies(models), torch.randn(20, 3), stack=True)._stacks


def test_a_factory_makes_the_users_module(linear_log, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import torch\ndef make():\n    return torch.nn.Identity()\n"
    code += "def own(s, a):\n    return torch.cat([s, a, a * a], 1)\n"
    (tmp_path / "mine.py").write_text(code)
    for name in ("mine.py:make", "mine.py:own", "torch.nn:Identity", "polynomial+mine.py:own"):
        assert one(linear_log, constant(0.5), name, gamma=0.9).value == pytest.approx(EXACT, rel=0.03)
    with pytest.raises(InputError, match="makes no network"):
        one(linear_log, constant(0.5), "torch.nn:Linear")


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("fourir:64", "not a feature map.*fourier"),
        ("fourier:many", "not a feature map"),
        ("fourier:0", "out of range"),
        ("learned:tdd", "objectives are td"),
        ("agent+", "not a feature map"),
        ("onehot+agent", "Use it alone"),
        ("polynomial:30", "polynomial terms"),
        ("agent@nowhere.zip", "nowhere.zip: no such file"),
        ("learned+agent:nothing", "no layer called 'nothing'"),
        ("nowhere:network", "cannot be imported"),
    ],
)
def test_refusals(cartpole_log, checkpoint, features, message):
    with pytest.raises(InputError, match=message):
        one(cartpole_log, checkpoint, features)


WORDS = ["learned", "agent", "pca", "tiles", "onehot", "td", "bcrl", "8", "0", ":", ":", "+", "@", "x", ""]


@given(st.lists(st.sampled_from(WORDS), max_size=7).map("".join))
def test_a_resized_name_means_the_resized_features(text):
    def meaning(found):
        return found.components, [(part.kind, part.argument, part.size) for part in found.parts]

    try:
        resized = parse(text, lambda _: None).resized(5)
    except InputError:
        return
    assert meaning(parse(resized.name, lambda _: None)) == meaning(resized)


def test_a_path_may_hold_a_plus(cartpole_log, checkpoint, tmp_path):
    (path := tmp_path / "a+tiles.zip").write_bytes(checkpoint.read_bytes())
    found = parse(f"agent@{path}+tiles", lambda name: name)
    assert [(part.kind, part.lender) for part in found.parts] == [("agent", str(path)), ("tiles", None)]


def test_a_tables_diagnostics_are_those_of_its_counts():
    policy = Table(np.full((16, 4), 0.25))
    log = torch_ope.collect("FrozenLake-v1", policy, 20_000, stochastic=True)
    found = one(log, policy, "onehot", stochastic=True, gamma=0.999).diagnostics
    pairs, counts = np.unique(log.observations * 4 + log.actions, return_counts=True)
    shares = counts / counts.sum()
    assert found.effective_rank == pytest.approx(np.exp(-shares @ np.log(shares)))
    assert found.condition_number == pytest.approx(counts.max() / counts.min())
    chain = np.zeros((64, 64))
    for action in range(4):
        places = log.observations * 4 + log.actions, log.next_observations * 4 + action
        np.add.at(chain, places, 0.25 * ~log.terminated)
    radius = np.abs(np.linalg.eigvals(chain[np.ix_(pairs, pairs)] / counts[:, None])).max()
    assert np.hypot(*found.eigenvalues[0]) == pytest.approx(radius, rel=1e-4)
    # The log is the policy's own.
    assert found.occupancy_weights[10] == pytest.approx(1, abs=0.05)


def test_the_reward_error_is_that_of_a_regression(linear_log):
    x = np.column_stack([np.ones(len(linear_log)), linear_log.observations, linear_log.actions])
    held, rewards = linear_log.held_out, linear_log.rewards
    errors = x[held] @ np.linalg.lstsq(x[~held], rewards[~held])[0] - rewards[held]
    found = one(linear_log, constant(0.5), lambda s, a: torch.cat([s, a], 1), gamma=0.9).diagnostics
    assert found.reward_error == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)

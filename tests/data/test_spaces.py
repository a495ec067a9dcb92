"""Every kind of space, from collection to a value that is known exactly."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from stable_baselines3 import PPO
from torch.distributions import Bernoulli, Categorical, Independent

import torch_ope
from torch_ope import InputError, evaluate, load_policies
from torch_ope.observations import to_tensors
from torch_ope.spaces import Spaces

pytestmark = pytest.mark.usefixtures("brief_training")

# For each: the space, how it shows a lamp that is on or off, and how a policy reads the lamp back.
VIEWS = {
    "start": (Discrete(2, start=-5), lambda on: on - 5, lambda s: s + 5),
    "multi": (MultiDiscrete([3, 2], start=[1, 7]), lambda on: np.array([2, 7 + on]), lambda s: s[:, 1] - 7),
    "binary": (MultiBinary([2, 2]), lambda on: np.int8([[1, 0], [on, 1]]), lambda s: s[:, 1, 0]),
    "tuple": (Tuple([Discrete(3), Discrete(2)]), lambda on: (2, on), lambda s: s[1]),
    "nested": (
        Dict({"a": Tuple([Box(0, 1), Dict({"on": Discrete(2, start=1)})]), "b": MultiBinary(2)}),
        lambda on: {"a": (np.float32([0.5]), {"on": on + 1}), "b": np.int8([0, 1])},
        lambda s: s["a"][1]["on"] - 1,
    ),
}
# For each: the space, and the one action that switches the lamp.
MOVES = {
    "start": (Discrete(3, start=-1), -1),
    "multi": (MultiDiscrete([2, 3], start=[0, 4]), [1, 5]),
    "binary": (MultiBinary(2), [1, 0]),
}


class Lamp(gymnasium.Env):
    """It starts off, and pays 1 while it is on."""

    def __init__(self, view, move):
        (self.observation_space, self.show, _), (self.action_space, self.switch) = view, move

    def reset(self, *, seed=None, options=None):
        self.on, self.steps = 0, 0
        return self.show(0), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward, self.steps = self.on, self.steps + 1
        self.on ^= np.array_equal(action, self.switch)
        return self.show(self.on), reward, False, self.steps == 12, {}


def lighter(view, move):
    """Switches the lamp on and leaves it, which is worth γ / (1 − γ)."""
    switch = torch.tensor(MOVES[move][1])
    other = {"start": switch + 1, "multi": switch - 1, "binary": 1 - switch}[move]
    return lambda s: torch.stack([switch, other])[VIEWS[view][2](s)]


@pytest.mark.parametrize(("view", "move"), list(zip(VIEWS, [*MOVES, *MOVES], strict=False)))
def test_the_value_is_exact(view, move, tmp_path):
    policy = lighter(view, move)
    log = torch_ope.collect(
        Lamp(VIEWS[view], MOVES[move]), policy, 2400, epsilon=0.7, out=tmp_path / "log.hdf5"
    )
    torch_ope.save_log(log, tmp_path / "minari")
    assert Spaces.from_json(log.spaces.to_json()).difference(log.spaces) is None
    for data in (tmp_path / "log.hdf5", tmp_path / "minari"):
        features = "auto" if view != "nested" else lambda s: VIEWS[view][2](s).float()
        assert evaluate(data, policy, gamma=0.8, features=features)[0].value == pytest.approx(4, rel=1e-3)
    torch_ope.train(log, policy, gamma=0.8, out=tmp_path)
    assert evaluate(log, policy, gamma=0.8, features=tmp_path)[0].value == pytest.approx(4, rel=0.03)


def test_a_feature_map_sees_actions_as_the_environment_does():
    policy, seen = lighter("start", "multi"), set()
    log = torch_ope.collect(Lamp(VIEWS["start"], MOVES["multi"]), policy, 1200, epsilon=0.7)

    def features(states, actions):
        seen.update(map(tuple, actions.tolist()))
        switches, on = (actions == torch.tensor([1, 5])).all(1), states == -4
        return torch.stack([on, on & switches], 1).float()

    assert evaluate(log, policy, features=features, gamma=0.8)[0].value == pytest.approx(4, rel=1e-3)
    assert seen == {(first, second) for first in (0, 1) for second in (4, 5, 6)}


def test_distributions_over_each_coordinate_multiply():
    pair, states = torch.tensor([[[0.9, 0.1], [0.3, 0.7]]]), torch.zeros(1, 1)
    space = Spaces.of(Box(0, 1), MultiBinary(2), "").action
    for output in (
        Independent(Categorical(pair), 1),
        Bernoulli(pair[..., 1]),
        list(map(Categorical, pair.unbind(1))),
    ):
        (target,) = load_policies(lambda _, output=output: output, stochastic=True)
        assert target.probabilities(states, space)[0].tolist() == pytest.approx([0.27, 0.63, 0.03, 0.07])


@pytest.mark.parametrize(
    "observations",
    [MultiDiscrete([3, 4]), MultiBinary(5), Dict({"z": MultiDiscrete([3, 4]), "a": Discrete(3)})],
)
@pytest.mark.parametrize("actions", [MultiDiscrete([2, 3]), MultiBinary(3)])
def test_stable_baselines_agents_act_as_predict_does(observations, actions, tmp_path):
    observations.seed(0)
    env = Lamp((observations, lambda _: observations.sample(), None), (actions, None))
    model = PPO("MultiInputPolicy" if isinstance(observations, Dict) else "MlpPolicy", env, seed=0)
    for parameter in model.policy.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save(tmp_path / "model")
    log = torch_ope.collect(env, tmp_path, 100)
    seen = to_tensors(log.observations, "cpu")
    seen = {key: part.numpy() for key, part in seen.items()} if isinstance(seen, dict) else seen.numpy()
    np.testing.assert_array_equal(log.actions, model.predict(seen, deterministic=True)[0])
    (target,) = load_policies(tmp_path, stochastic=True)
    space, first = target.spaces.action, to_tensors(log.observations[:1], "cpu")
    theirs = model.policy.get_distribution(first).log_prob(space.table.float()).exp()
    torch.testing.assert_close(target.probabilities(first, space)[0], theirs)


def test_images_stay_bytes_and_may_have_their_channels_at_either_end():
    images = np.random.default_rng(0).integers(256, size=(201, 9, 9, 3), dtype=np.uint8)
    none, given = np.zeros(200, int), set()
    last = torch_ope.Transitions(images[:-1], none, none + 1, images[1:], none, none)
    first = replace(
        last,
        observations=images[:-1].transpose(0, 3, 1, 2),
        next_observations=images[1:].transpose(0, 3, 1, 2),
    )

    def policy(seen):
        given.add((seen.dtype, seen.shape[1:]))
        return torch.zeros(len(seen), dtype=torch.long)

    features = lambda seen: seen[:, 0, :2, 1] / 255  # noqa: E731
    plain = evaluate(last, policy, features=features)[0]
    policy.observation_space, policy.action_space = Box(0, 255, (9, 9, 3), np.uint8), Discrete(1)
    assert evaluate(first, policy, features=features)[0] == plain and given == {(torch.uint8, (9, 9, 3))}


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (Text(5), Discrete(2), "Text.* is not supported"),
        (Discrete(2), Tuple([Discrete(2), Box(0, 1)]), "Tuple.* is not supported"),
        (Discrete(2), MultiBinary(70), "combinations of actions, and the limit is 1,024"),
    ],
)
def test_other_spaces_are_refused(observations, actions, message):
    with pytest.raises(InputError, match=message):
        torch_ope.collect(Lamp((observations, None, None), (actions, None)), lambda s: s, 5)


@pytest.mark.parametrize(("column", "message"), [(0, "discrete values"), (1, "actions, and the limit")])
def test_a_vast_discrete_space_is_refused_before_it_is_made(column, message):
    columns = np.zeros((6, 200), int)
    columns[column, 0] = 10**12
    with pytest.raises(InputError, match=message):
        evaluate(torch_ope.Transitions(*columns), lambda s: 0 * s, features="learned")

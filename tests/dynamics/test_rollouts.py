"""The transition model and its rollouts, on systems whose steps are known."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from helpers import constant, linear_system_log, linear_system_value
from torch.nn.functional import pad

import torch_ope
from torch_ope import InputError, Transitions, evaluate, train
from torch_ope.cli.main import main
from torch_ope.dynamics.limits import ending_limits, walls
from torch_ope.dynamics.priorities import Priorities
from torch_ope.dynamics.rollouts import Simulator
from torch_ope.tuning import EFFORTS, Tuning

pytestmark = pytest.mark.usefixtures("brief_training")


def drift_log(actions, reward, cliff=np.inf, episodes=300, length=20):
    """s′ = s + 0.1 a from about 0, under random `actions` within these limits. It ends past the `cliff`."""
    rng, rows = np.random.default_rng(0), []
    for _ in range(episodes):
        state = rng.normal(0, 0.02)
        for step, action in enumerate(rng.uniform(*actions, length)):
            following = state + 0.1 * action
            rows.append(
                ([state], [action], reward(state), [following], following > cliff, step == length - 1)
            )
            if (state := following) > cliff:
                break
    return Transitions(*map(np.array, zip(*rows, strict=True)))


def test_endings_are_read_from_the_fewest_faces():
    rng = np.random.default_rng(0)
    states = torch.tensor(rng.normal(size=(20_000, 3)))
    # The third coordinate is extreme wherever the first is, and decides nothing.
    states[:, 2] = states[:, 0] + 0.3 * states[:, 2]
    ended = (states[:, 0] > 2) | (states[:, 1] < -2.5)
    expected = torch.tensor([[-torch.inf, -2.5, -torch.inf], [2, torch.inf, torch.inf]]).double()
    torch.testing.assert_close(ending_limits(states[~ended], states[ended]), expected, atol=0.01, rtol=0)


def test_a_clipped_coordinate_is_a_wall():
    states = torch.randn(1000, 2, generator=torch.Generator().manual_seed(0)).double()
    states[:, 0].clamp_(max=1)
    assert walls(states, torch.tensor([[-9.0, -9], [9, 9]]).double()).tolist() == [[-9, -9], [1, 9]]


def test_a_policy_falls_where_the_log_fell_though_it_gets_there_faster():
    log = drift_log((-0.6, 1), lambda s: 1.0, cliff=0.55)
    (result,) = evaluate(log, constant(1.0), gamma=0.9)
    assert result.value == pytest.approx((1 - 0.9**6) / 0.1, rel=0.04)


@pytest.mark.parametrize("span", [{"gamma": 0.97}, {"horizon": 40}])
def test_a_constant_added_to_the_rewards_moves_every_value_alike(span):
    # One policy stays in the log, and the other leaves it for good.
    log, policies = drift_log((-1, 1), lambda s: -abs(s)), [constant(0.0), constant(1.0)]
    plain, raised = (evaluate(replace(log, rewards=log.rewards + c), policies, **span) for c in (0, 5))
    length = span.get("horizon", 1 / 0.03)
    for low, high in zip(plain, raised, strict=True):
        assert high.value - low.value == pytest.approx(
            5 * length, abs=0.02 * (plain[0].value - plain[1].value)
        )
    # Counting what was cut off as 0 would flatter the one that left.
    assert plain[1].value < 0.8 * length * np.quantile(log.rewards, 0.01) and plain[1].trust == "weak"


@pytest.mark.parametrize("rule", [lambda s: s[:, 0] > 1.15, {0: [None, 1.15]}, {"0": [-9, "1.15"]}])
def test_the_tasks_own_rule_ends_episodes_that_the_log_never_ended(rule):
    log = drift_log((-1, 1), lambda s: 1.0)
    assert log.next_observations.max() < 1
    (result,) = evaluate(
        log, constant(1.0), gamma=0.9, features="observations", imagine=True, terminates=rule
    )
    assert result.value == pytest.approx((1 - 0.9**12) / 0.1, rel=0.06)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda s: s[:, 0] < 0.9, "of the steps that go on"),
        (lambda s: s[0] > 9, "one flag for each"),
        ({3: [0, 1]}, "an observation has 1"),
        ({0: [1, 0]}, "leaves no state"),
        ({0: 1}, "not a set of bounds"),
    ],
)
def test_a_rule_that_cannot_be_right_is_refused(rule, message):
    with pytest.raises(InputError, match=f"--terminates: .*{message}"):
        evaluate(drift_log((-1, 1), abs, episodes=20), constant(0.0), terminates=rule)


def test_bounds_come_from_a_flag_and_are_recorded(cartpole_log, checkpoint, tmp_path):
    job = ["--data", str(cartpole_log), "--policies", str(checkpoint), "--out", str(tmp_path)]
    assert main(["evaluate", *job, "--features", "observations", "--terminates", "{0: [-2.4, 2.4]}"]) == 0
    assert torch_ope.load_results(tmp_path).settings["terminates"] == {"0": [-2.4, 2.4]}


def test_a_copied_column_changes_nothing():
    log = linear_system_log()
    twice = {name: getattr(log, name)[:, [0, 0]] for name in ("observations", "next_observations")}
    (result,) = evaluate(replace(log, **twice), constant(0.3), gamma=0.9)
    assert result.trust == "ok" and result.diagnostics.unseen_steps < 0.1
    assert result.value == pytest.approx(linear_system_value(0.3, 0.09, 0.9), rel=0.07)


def test_the_model_is_trained_only_where_it_is_used():
    log, brief = linear_system_log(), replace(EFFORTS["default"], rounds=5, model_rounds=5)
    assert train(log, constant(0.0), effort=brief, imagine=False).model is None
    assert evaluate(log, constant(0.0), effort=brief, features="observations")[0].imagined == 0


def test_one_unexplained_ending_does_not_drain_a_briefly_trained_model():
    log = drift_log((-0.2, 0.2), lambda s: 1.0)
    ended = np.arange(len(log)) == 19
    log = Transitions(log.observations, log.actions, log.rewards, log.next_observations, ended, log.truncated)
    (result,) = evaluate(log, constant(0.0), gamma=0.99, effort=replace(EFFORTS["fast"], model_rounds=15))
    # One ending in 6,000 steps leaves 1 / (0.01 + 1 / 6000) = 98.4.
    assert result.value == pytest.approx(98.4, abs=1.7)


def test_a_shaped_reward_pays_nothing_for_recovering_from_the_models_noise():
    # The noise is a rare kick, so a Gaussian of its size leaves the state further out on average.
    rng, states = np.random.default_rng(0), np.zeros((101, 200, 1))
    for step in range(100):
        kicks = rng.choice([-1, 0, 1], (200, 1), p=[0.05, 0.9, 0.05])
        states[step + 1] = 0.5 * states[step] + kicks
    now, following = (x.swapaxes(0, 1).reshape(-1, 1) for x in (states[:-1], states[1:]))
    actions, last = rng.normal(size=now.shape), np.arange(len(now)) % 100 == 99
    log = Transitions(now, actions, np.abs(now) - np.abs(following), following, last & False, last)
    trained = train(log, constant(0.0))
    model = trained.model.network(trained.architecture.spaces, torch.device("cpu"))
    state, earned = torch.zeros(500, 1).double(), 0.0
    torch.manual_seed(0)
    with torch.no_grad():
        for _ in range(100):
            outcome = model.step(state, torch.zeros(500, 1), torch.randn(500, 2))
            earned += model.earned(state, torch.zeros(500, 1), outcome.states).mean().item()
            state = outcome.states
    # The rewards telescope, to minus the last state's size.
    assert earned == pytest.approx(-state.abs().mean().item(), abs=1.0)


def test_a_shaped_reward_adds_up_to_nothing_around_a_loop_of_longer_steps_than_the_logs():
    rng = np.random.default_rng(0)
    now = rng.uniform(-1, 1, (20_000, 2))
    following, size = now + rng.normal(0, 0.02, now.shape), partial(np.linalg.norm, axis=1)
    last = np.ones(len(now), bool)
    log = Transitions(now, 0 * now[:, :1], size(now) - size(following), following, ~last, last)
    trained = train(log, constant(0.0))
    model = trained.model.network(trained.architecture.spaces, torch.device("cpu"))
    # Each pair of steps goes out and back, so it truly earns 0.
    here = torch.tensor(now[:4000]) / 4
    there = here + torch.tensor(rng.normal(0, 0.06, here.shape))
    states, changes = torch.cat([here, there]), torch.cat([there - here, here - there])
    with torch.no_grad():
        steps = model.outcomes(pad(changes, (0, 1)))[:, :-1]
        rewards, _ = model.reward(model.inputs(states, 0 * states[:, :1]), steps)
    assert rewards.view(2, -1).sum(0).abs().mean() < 0.1 * rewards.abs().mean()


@pytest.mark.parametrize("column", ["clock", "goal"])
def test_a_column_that_hardly_changes_leaves_the_rewards_right(column):
    log = linear_system_log()
    step, goal = np.arange(len(log)) % 20, np.random.default_rng(0).normal(0, 1e6, 400)[log.episodes]
    now, following = (step / 21, (step + 1) / 21) if column == "clock" else (goal, goal)
    log = replace(
        log,
        observations=np.column_stack([log.observations, now]).astype("f4"),
        next_observations=np.column_stack([log.next_observations, following]).astype("f4"),
    )
    trained = train(log, constant(0.0))
    model = trained.model.network(trained.architecture.spaces, torch.device("cpu"))
    with torch.no_grad():
        states, actions = torch.tensor(log.observations).double(), torch.tensor(log.actions)
        rewards = model.earned(states, actions, model.step(states, actions).states)
    assert np.abs(rewards.numpy() - log.rewards).mean() < 0.1 * log.rewards.std()


def test_rollouts_that_ended_take_no_more_steps_and_change_no_other_policy(monkeypatch):
    log, falling, staying = drift_log((-0.6, 1), lambda s: 1.0, cliff=0.55), constant(1.0), constant(0.0)
    features, stepped, step = train(log, [falling, staying]), [], Simulator.step
    monkeypatch.setattr(Simulator, "step", lambda *given: stepped.append(len(given[1])) or step(*given))

    def valued(*policies):
        stepped.clear()
        return evaluate(log, list(policies), gamma=0.97, features=features)[-1].value, sum(stepped)

    (alone, rows), (in_company, more_rows) = valued(staying), valued(falling, staying)
    assert in_company == pytest.approx(alone, rel=1e-4) and rows < more_rows < 1.35 * rows


def test_the_model_grows_with_the_state():
    small, usual, large = (Tuning().for_states(size) for size in (2, 12, 100))
    assert usual == Tuning() and small.model_widths[0] < usual.model_widths[0] < large.model_widths[0]
    brief = Tuning(rounds=5, model_rounds=5)
    trained = train(linear_system_log(), constant(0.0), effort=brief)
    assert trained.model.shape.widths == small.model_widths and trained.architecture.widths == (64, 64, 64)
    alone = train(linear_system_log(), constant(0.0), effort=brief, imagine=False)
    assert alone.architecture.widths == brief.widths


def model_of_steps(states, following, seed=0):
    """A model of single steps under actions that do nothing, as a function of states that draws the next."""
    actions, last = np.random.default_rng(0).normal(size=(len(states), 1)), np.ones(len(states), bool)
    log = Transitions(states, actions, actions[:, 0], following, ~last, last)
    trained = train(log, constant(0.0), effort=replace(EFFORTS["fast"], rounds=1, settled_error=0), seed=seed)
    model = trained.model.network(trained.architecture.spaces, torch.device("cpu"))

    @torch.no_grad()
    def draws(*state, count=20_000):
        shocks = torch.randn(count, len(state) + 1, generator=torch.Generator().manual_seed(0))
        starts = torch.tensor(state).double().expand(count, -1)
        return model.step(starts, torch.zeros(count, 1), shocks).states.numpy()

    return draws


@pytest.mark.parametrize("seed", [0, 4])
def test_a_flag_is_set_as_often_as_in_the_log_and_never_where_it_never_was(seed):
    rng = np.random.default_rng(1)
    height, flag = rng.uniform(-1, 1, 20_000), rng.random(20_000) < 0.3
    touches = (height < 0) & (rng.random(20_000) < np.where(flag, 0.9, 0.2))
    draws = model_of_steps(np.c_[height, flag], np.c_[rng.uniform(-1, 1, 20_000), touches], seed)
    assert draws(0.5, 0)[:, 1].mean() < 0.001
    assert [draws(-0.5, now)[:, 1].mean() for now in (0, 1)] == pytest.approx([0.2, 0.9], abs=0.03)


def test_a_count_moves_as_often_as_in_the_log():
    rng = np.random.default_rng(1)
    counts = rng.integers(0, 30, (20_000, 1)).astype(float)
    moves = model_of_steps(counts, counts + (rng.random(counts.shape) < 0.1))(12) - 12
    assert set(moves.flat) <= {-1, 0, 1} and moves.mean() == pytest.approx(0.1, abs=0.02)


def test_a_clipped_step_reaches_the_wall_as_often_as_in_the_log():
    rng = np.random.default_rng(1)
    states = rng.uniform(-1, 1, (20_000, 1))
    following = np.minimum(states + rng.normal(0.3, 0.3, states.shape), 1)
    # From 0.9, the step is short of the wall with a chance of Φ(−2/3).
    assert (model_of_steps(states, following)(0.9) == 1).mean() == pytest.approx(0.748, abs=0.04)


def test_a_wall_also_stops_a_coordinate_that_moves_with_the_clipped_one():
    rng = np.random.default_rng(1)
    place, goal = rng.uniform(-1, 1, (2, 20_000))
    following = np.minimum(place + 0.4, 1)
    draws = model_of_steps(np.c_[place, goal - place], np.c_[following, goal - following])
    assert draws(0.95, -1).mean(0) == pytest.approx([1, -1.05], abs=0.02)


def test_prioritised_rows_keep_the_mean_of_all_the_rows():
    values, rows = torch.rand(1000, generator=torch.Generator().manual_seed(0)), torch.arange(100, 1000)
    priorities = Priorities(rows, len(values), 0.8)
    priorities.errors.copy_(values > 0.99)
    drawn, weights = priorities.draw(400_000)
    assert drawn.min() == 100 and drawn.max() == 999
    assert (values[drawn] > 0.99).float().mean().item() == pytest.approx(0.8, abs=0.01)
    assert (weights * values[drawn]).mean().item() == pytest.approx(values[rows].mean().item(), rel=0.01)


@pytest.mark.parametrize(("horizon", "steps"), [(9, 9), (14, 12)])
def test_few_features_keep_time_over_a_horizon_by_the_rollouts(horizon, steps):
    log = drift_log((-0.6, 1), lambda s: -1.0, cliff=0.575)
    (result,) = evaluate(log, constant(0.5), horizon=horizon, features="observations", imagine=True)
    assert result.value == pytest.approx(-steps, abs=0.2)

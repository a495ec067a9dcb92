"""Every number that was tuned on the benchmarks, and the presets that `effort` names."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """What the defaults trade off. To vary one, pass `effort=Tuning(...)`. A round is four training steps."""

    # The feature network. More width and rounds lower the error where the log covers the policy.
    widths: tuple[int, ...] = (96, 96, 96)
    rounds: int = 1000
    # The share of those rounds that it takes beside an exact transition model, and beside a noisy one.
    rounds_beside_model: tuple[float, float] = (0.06, 0.3)
    # The share of those widths that it has beside any model. More makes the fits slower, and little better.
    width_beside_model: float = 2 / 3
    rate: float = 3e-3
    # A borrowed network has more to lose.
    agent_rate: float = 3e-4
    # TD is slow to settle at a larger discount, and the closed form carries the values further.
    training_gamma: float = 0.99
    # Both networks learn more from each step in their layers' eigenbases, at a third more time.
    whiten: bool = True
    # The share of the rounds for networks that continue on a grown log. More follow its new rows closer.
    continued_share: float = 0.3

    # The transition model. The mean of more members errs less off the log, at a cost in proportion.
    members: int = 3
    model_widths: tuple[int, ...] = (96, 96, 96, 96)
    model_rounds: int = 340
    # The share of them for the reward of an exact model, and of a noisy one, whose noise it must not pay for.
    reward_rounds: tuple[float, float] = (0.25, 1.0)
    model_rate: float = 7e-3
    # Training winds down once the standardised held-out error is below this. Higher saves time on easy tasks.
    settled_error: float = 0.01
    # More decay extrapolates more smoothly, and fits the log less closely.
    model_decay: float = 0.15
    # The share of its rows that are drawn by their errors. More favour rare events over the rest.
    prioritised: float = 0.8

    # Rollouts. More rows for each policy lower their noise.
    imagined_rows: int = 30_000
    # How far a rollout may go past the log, in each coordinate's range. Further, the model invents more.
    margin: float = 0.5
    # After that, a task that never ends pays this quantile of its rewards. Higher flatters a stray policy.
    floor_quantile: float = 0.01
    # An outcome gets its whole predicted noise from this standardised error up. Lower suits noisier tasks.
    noisy_error: float = 0.35
    # The multiple of the members' disagreement that is added as noise. More spreads rollouts out.
    disagreement_noise: float = 1.0

    # The ridge, as a share of the features' variance. Fixed features are often few and nearly exact.
    ridge: float = 1e-2
    fixed_ridge: float = 1e-7
    # A continuous action counts as the policy's within this many of the log's standard deviations.
    reach: float = 0.55
    # Rows where the log acts otherwise keep this weight, as they teach how Q varies with the action.
    least_weight: float = 0.1
    # The same in a log of decisions, where Q's error at those rows would pull a value towards the log's own.
    least_decision_weight: float = 0.002
    # Longer traces lean less on the features, and add noise.
    trace_steps: int = 32
    # The limits of a row's occupancy ratio. Wider ones follow the policy more closely, on fewer rows.
    least_ratio: float = 0.05
    largest_ratio: float = 50.0
    # The most weight that imagined rows can hold. The rest keeps the fit to the log.
    largest_share: float = 0.98

    # The interval's multiples of each measured error. Larger ones cover more often, and say less.
    learned_sensitivity: float = 1.75
    fixed_sensitivity: float = 3.0
    one_step_error: float = 0.5
    off_log_error: float = 1.0
    disputed_error: float = 0.2
    # An error that all members share nears this part of the value, and is half that at this disagreement.
    shared_error: float = 0.13
    telling_disagreement: float = 0.005
    # Disagreement under this share of a step's own noise tells of little error too.
    hidden_by_noise: float = 0.1
    # That error follows this power of the share of steps where the log is sparse. At 0, density is ignored.
    sparse_power: float = 0.5

    def for_log(self, rows: int) -> Tuning:
        """The same with fewer rounds for a small log, which has less to teach."""
        share = min(max(rows / 50_000, 0.1), 1.0) ** 0.5
        rounds, model_rounds = (max(round(share * count), 1) for count in (self.rounds, self.model_rounds))
        return replace(self, rounds=rounds, model_rounds=model_rounds)

    def for_states(self, size: int) -> Tuning:
        """The same with a smaller transition model below 12 coordinates, and a larger, slower one above."""
        scale = min((max(size, 8) / 12) ** 0.5, 1.2)
        widths = tuple(8 * max(round(scale * width / 8), 1) for width in self.model_widths)
        rounds, rate = max(round(scale * self.model_rounds), 1), self.model_rate / max(scale, 1) ** 2
        return replace(self, model_widths=widths, model_rounds=rounds, model_rate=rate)


EFFORTS = {
    "fast": Tuning(
        widths=(64, 64, 64),
        rounds=400,
        width_beside_model=1.0,
        model_widths=(80, 80, 80),
        model_rounds=200,
        imagined_rows=12_000,
    ),
    "default": Tuning(),
    "thorough": Tuning(
        widths=(160, 160, 160),
        rounds=2000,
        members=5,
        model_widths=(128,) * 5,
        model_rounds=1000,
        settled_error=0.003,
        imagined_rows=100_000,
    ),
}

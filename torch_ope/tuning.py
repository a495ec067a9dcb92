"""How much work each `effort` does."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Recipe:
    """A round draws rows once, and takes a few steps on them. `imagined_rows` is for each policy."""

    widths: tuple[int, ...]
    rounds: int
    model_widths: tuple[int, ...]
    model_rounds: int
    imagined_rows: int

    def for_log(self, rows: int) -> Recipe:
        """A small log has less to teach, so it gets fewer rounds."""
        share = min(max(rows / 50_000, 0.1), 1.0) ** 0.5
        rounds, model_rounds = (max(round(share * count), 1) for count in (self.rounds, self.model_rounds))
        return replace(self, rounds=rounds, model_rounds=model_rounds)


RECIPES = {
    "fast": Recipe((64, 64, 64), 300, (96, 96, 96), 400, 12_000),
    "default": Recipe((128, 128, 128), 1000, (192, 192, 192), 1300, 40_000),
    "thorough": Recipe((192, 192, 192), 2000, (256, 256, 256), 3000, 100_000),
}

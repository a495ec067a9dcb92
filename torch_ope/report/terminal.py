"""The ranked table."""

import math

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torch_ope.errors import printable
from torch_ope.evaluation.results import PolicyResult, Results

_COLOURS = {"ok": "green", "weak": "yellow", "unsupported": "red"}


def _decimals(results: Results) -> int:
    """Enough to show four digits of the largest value."""
    values = [policy.value for policy in results] + [policy.truth.value for policy in results if policy.truth]
    largest = max((abs(value) for value in values if value), default=1.0)
    return min(max(3 - math.floor(math.log10(largest)), 0), 8)


def _cells(policy: PolicyResult, decimals: int) -> dict[str, str | None]:
    def number(value: float) -> str:
        return f"{value:z.{decimals}f}"

    truth = None
    if policy.truth is not None:
        truth = " ± ".join(
            number(part) for part in (policy.truth.value, policy.truth.stderr) if part is not None
        )
    return {
        "step": None if policy.step is None else str(policy.step),
        "value": "-" if policy.value is None else number(policy.value),
        "interval": "-" if policy.interval is None else " to ".join(map(number, policy.interval)),
        "true value": truth,
        "chi2": "-" if policy.chi2 is None else f"{policy.chi2:.3g}",
        "bound": "-" if policy.bound is None else f"±{policy.bound.paper:.1e}",
    }


def print_results(results: Results, console: Console | None = None) -> None:
    """Print the policies, best first, with the reasons for each verdict."""
    console = console or Console()
    ranked, decimals = results.ranked, _decimals(results)
    rows = [_cells(policy, decimals) for policy in ranked]
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in ("#", "policy", *columns, "trust"):
        table.add_column(column, justify="left" if column in ("policy", "trust") else "right", no_wrap=True)
    for rank, (policy, row) in enumerate(zip(ranked, rows, strict=True), 1):
        table.add_row(
            "-" if policy.value is None else str(rank),
            Text(printable(policy.name)),
            *(row[column] or "-" for column in columns),
            Text(policy.trust, _COLOURS[policy.trust]),
        )
    # A narrow terminal wraps the lines; squeezing the columns would cut digits off the numbers.
    table.width = console.measure(table, options=console.options.update_width(10_000)).maximum

    def say(line: str, style: str = "") -> None:
        console.print(Text(printable(line), style), soft_wrap=True)

    log = results.log
    say(f"Estimated {results.quantity}", "bold")
    say(f"{log.source}: {log.transitions:,} transitions, {log.episodes:,} episodes")
    say(f"Features: {results.settings['features']}")
    console.line()
    console.print(table, crop=False)
    console.line()
    for policy in ranked:
        for reason in policy.reasons:
            say(f"{policy.name}: {reason}.")
    level = f"{100 * (1 - results.settings['delta']):g}%"
    say(f"The {level} interval is sampling noise alone. Bias from the features can be larger.", "dim")
    note = "The bound is the paper's half-width, which assumes Bellman-complete features"
    low, high = log.value_range
    if (widths := [policy.bound.paper for policy in ranked if policy.bound]) and min(widths) > high - low:
        note += f"; here it exceeds the range of possible values, {low:.4g} to {high:.4g}"
    say(f"{note}.", "dim")

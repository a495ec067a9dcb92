"""The terminal's tables of results and of paired differences."""

import math
from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from torch_ope.errors import printable
from torch_ope.results import Bound, CrossCheck, LogSummary, PolicyResult, Results, Risk
from torch_ope.uncertainty.decisions import Check, Difference, difference, lead

_COLOURS = {"ok": "green", "weak": "yellow", "unsupported": "red"}


class Printer:
    """Prints users' text as text, and all numbers to four digits of the largest of `values`."""

    def __init__(self, values: Iterable[float | None], console: Console | None = None) -> None:
        self.console = console or Console()
        largest = max((abs(value) for value in values if value), default=1.0)
        self._decimals = min(max(3 - math.floor(math.log10(largest)), 0), 8)

    def numbers(self, *values: float | None, between: str = " to ", sign: str = "") -> str:
        shown = (f"{value:{sign}z.{self._decimals}f}" for value in values if value is not None)
        return between.join(shown) or "-"

    def say(self, line: str, style: str = "") -> None:
        self.console.print(Text(printable(line), style), soft_wrap=True)

    def heading(self, quantity: str, log: LogSummary) -> None:
        self.say(f"Estimated {quantity}", "bold")
        self.say(f"{log.source}: {log.transitions:,} transitions, {log.episodes:,} episodes")
        for note in log.notes:
            self.say(f"  {note}", "dim")

    def table(self, rows: list[dict[str, str | None]]) -> None:
        """A column that no row fills is left out."""
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name in columns:
            table.add_column(
                name,
                justify="left" if name in ("policy", "features", "trust", "group", "estimator") else "right",
                no_wrap=True,
            )
        for row in rows:
            styles = {"trust": _COLOURS.get(str(row.get("trust")), "")}
            table.add_row(*(Text(printable(row[name] or "-"), styles.get(name, "")) for name in columns))
        # A narrow terminal wraps the lines; squeezing the columns would cut digits off the numbers.
        table.width = self.console.measure(table, options=self.console.options.update_width(10_000)).maximum
        self.console.line()
        self.console.print(table, crop=False)
        self.console.line()

    def lead(self, found: Difference) -> str:
        return f"{self.numbers(found.value, sign='+')} ({self.numbers(*found.interval, sign='+')})"


def printer_for(results: Results, console: Console | None = None) -> Printer:
    return Printer([*(p.value for p in results), *(p.truth.value for p in results if p.truth)], console)


def confidence(results: Results) -> str:
    """The intervals' level, as in "95%"."""
    return f"{100 * (1 - results.settings['delta']):g}%"


def _half_width(bound: Bound) -> float:
    return bound.paper if bound.tight is None else bound.tight


def _vacuous(bound: Bound, results: Results) -> bool:
    low, high = results.log.value_range
    return 2 * _half_width(bound) > high - low


def _bound_cell(page: Printer, results: Results, bound: Bound | None) -> str | None:
    if bound is None or _vacuous(bound, results):
        return None
    return page.numbers(bound.center, _half_width(bound), between=" ± ")


def _cells(page: Printer, results: Results, rank: int | None, policy: PolicyResult) -> dict[str, str | None]:
    truth = policy.truth
    return {
        "#": "-" if policy.value is None or rank is None else str(rank),
        "policy": policy.name,
        "step": None if policy.step is None else str(policy.step),
        "value": page.numbers(policy.value),
        "interval": page.numbers(*policy.interval or ()),
        "true value": page.numbers(truth.value, truth.stderr, between=" ± ") if truth else None,
        "best": None if policy.p_best is None else f"{policy.p_best:.0%}",
        "chi2": "-" if policy.chi2 is None else f"{policy.chi2:.3g}",
        "bound": _bound_cell(page, results, policy.bound),
        "trust": policy.trust,
    }


def lead_over_logged(results: Results, policy: PolicyResult) -> Difference | None:
    """None unless both have a value, and their errors are paired."""
    if not (results.logged and results.covariance) or policy is results.logged or policy.value is None:
        return None
    return lead(results, policy, results.logged)


def with_logged(results: Results) -> list[PolicyResult]:
    """The policies, best first, and then the logging policy."""
    return results.ranked + ([results.logged] if results.logged else [])


def cross_check_name(name: str, check: CrossCheck) -> str:
    return name + " (estimated propensities)" * check.estimated_propensities


def _print_cross_checks(page: Printer, results: Results) -> None:
    rows: list[dict[str, str | None]] = [
        {
            "policy": policy.name,
            "estimator": cross_check_name(name, check),
            "value": page.numbers(check.value),
            "interval": page.numbers(*check.interval),
            "effective episodes": f"{check.effective_sample_size:,.0f}",
        }
        for policy in results.ranked
        for name, check in policy.cross_checks.items()
    ]
    if rows:
        page.say("Cross-checks", "bold")
        page.table(rows)


def risk_cells(page: Printer, risk: Risk) -> dict[str, str | None]:
    """The median, and the lowest tenth."""
    at = {level: pair for level, *pair in zip(risk.levels, risk.quantiles, risk.cvar, strict=True)}
    figures = {"median": at[0.5][0], "10% quantile": at[0.1][0], "10% CVaR": at[0.1][1]}
    return {name: page.numbers(figure) for name, figure in figures.items()}


def _print_risks(page: Printer, results: Results) -> None:
    if any(policy.risk for policy in results):
        page.say("Spread of the return", "bold")
        risks = [(policy.name, policy.risk) for policy in with_logged(results) if policy.risk]
        page.table([{"policy": name, **risk_cells(page, r), "estimator": r.method} for name, r in risks])


def own_reasons(results: Results, in_group: PolicyResult) -> list[str]:
    """The reasons for a policy's verdict in a subgroup, but for those that it has in the whole `results`."""
    general = {
        reason for policy in with_logged(results) if policy.name == in_group.name for reason in policy.reasons
    }
    return [reason for reason in in_group.reasons if reason not in general]


def _print_subgroups(page: Printer, results: Results) -> None:
    rows: list[dict[str, str | None]] = [
        {
            "group": name,
            "episodes": f"{group.log.episodes:,}",
            "policy": policy.name,
            "value": page.numbers(policy.value),
            "interval": page.numbers(*policy.interval or ()),
            "lead over logged": page.lead(found) if (found := lead_over_logged(group, policy)) else None,
            "trust": policy.trust,
        }
        for name, group in results.subgroups.items()
        for policy in with_logged(group)
    ]
    if rows:
        page.say("Subgroups of start states", "bold")
        page.table(rows)
    for name, group in results.subgroups.items():
        for policy in group.ranked:
            for reason in own_reasons(results, policy):
                page.say(f"{policy.name}, where {name}: {reason}.")


def _pick_line(page: Printer, results: Results, pick: PolicyResult) -> str:
    line = f"Pick: {pick.name} ({pick.trust}), the highest informative estimate."
    others = [policy.name for policy in results.ranked if policy.value is not None and policy is not pick]
    if others and results.covariance:
        line += f" Against {others[0]}: {page.lead(difference(results, pick.name, others[0]))}."
    return line


def _bound_line(results: Results) -> str:
    low, high = results.log.value_range
    wide = [_vacuous(policy.bound, results) for policy in results if policy.bound]
    why = f"it is wider than the range of possible values, {low:.4g} to {high:.4g}."
    if all(wide):
        return f"The bound is left out: {why}" if wide else "No policy has a bound."
    line = "The bound assumes Bellman-complete features, and the log's start states and range of rewards."
    return f"{line} It is left out for {sum(wide)} of {len(wide)}, where {why}" if any(wide) else line


def print_results(results: Results, console: Console | None = None) -> None:
    """Print the policies, best first, with the reasons for each verdict."""
    page = printer_for(results, console)
    page.heading(results.quantity, results.log)
    page.say(f"Features: {results.settings['features']}")
    rows = [_cells(page, results, rank, policy) for rank, policy in enumerate(results.ranked, 1)]
    page.table(rows + ([_cells(page, results, None, results.logged)] if results.logged else []))
    for section in (_print_cross_checks, _print_risks, _print_subgroups):
        section(page, results)
    for policy in with_logged(results):
        for reason in policy.reasons:
            page.say(f"{policy.name}: {reason}.")
    if results.pick is not None and len(results) > 1:
        page.say(_pick_line(page, results, results.pick), "bold")
    held = "sampling noise and the features' error" if results.covariance else "sampling noise alone"
    page.say(f"The {confidence(results)} interval holds {held}.", "dim")
    page.say(_bound_line(results), "dim")
    page.say(results.assumption, "dim")


def print_check(results: Results, check: Check, console: Console | None = None) -> None:
    """Print each policy's lead over the baseline, and whether the candidate passed."""
    page = printer_for(results, console)
    page.say(
        f"Lead over {check.baseline} in {results.quantity}, with {confidence(results)} intervals", "bold"
    )
    rows: list[dict[str, str | None]] = []
    for policy in results.ranked:
        found = check.leads.get(policy.name)
        if policy.name != check.baseline:
            lead, ahead = (page.lead(found), f"{found.probability:.0%}") if found else ("-", "-")
            rows.append({"policy": policy.name, "lead": lead, "ahead": ahead, "trust": policy.trust})
    page.table(rows)
    page.say(f"{'Passed' if check else 'Failed'}: {check.reason}.", "bold green" if check else "bold red")


def print_point(results: Results, policy: PolicyResult, console: Console | None = None) -> None:
    """One line for one of the policies."""
    page = printer_for(results, console)
    value = f"{page.numbers(policy.value)} ({page.numbers(*policy.interval)}), " if policy.interval else ""
    page.say(f"{policy.name}: {value}{'; '.join([policy.trust, *policy.reasons])}")

"""`report.html`: one evaluation on one page, for someone who must decide. It needs no network or script."""

from collections.abc import Iterable
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from torch_ope.errors import printable
from torch_ope.report.terminal import (
    Printer,
    confidence,
    cross_check_name,
    lead_over_logged,
    own_reasons,
    printer_for,
    risk_cells,
    with_logged,
)
from torch_ope.results import CrossCheck, PolicyResult, Results
from torch_ope.uncertainty.decisions import difference

FILE_NAME = "report.html"
GENERATOR = '<meta name="generator" content="torch_ope">'


class Bar(NamedTuple):
    """A value and its interval, drawn in the style of its verdict."""

    value: float
    lower: float
    upper: float
    trust: str


class Row(NamedTuple):
    cells: dict[str, str | None]
    bar: Bar | None = None


class Table(NamedTuple):
    """A section of the page. Its rows' bars share one axis, with a line at `reference` if there is one."""

    title: str
    explanation: str
    rows: list[Row]
    reference: float | None = None

    @property
    def columns(self) -> list[str]:
        """Those that any row fills."""
        return [name for name in self.rows[0].cells if any(row.cells[name] for row in self.rows)]

    @property
    def axis(self) -> tuple[float, float] | None:
        ends = [end for row in self.rows if row.bar for end in row.bar[:3]]
        ends += [self.reference] if ends and self.reference is not None else []
        return (min(ends), max(ends)) if ends else None


def _bar(value: float | None, interval: tuple[float, float] | None, trust: str) -> Bar | None:
    return None if value is None or interval is None else Bar(value, *interval, trust)


def _ranking(results: Results, show: Printer) -> Table:
    def row(rank: int, policy: PolicyResult) -> Row:
        truth = policy.truth
        cells = {
            "#": None if policy.value is None or policy is results.logged else str(rank),
            "Policy": policy.name,
            "Verdict": policy.trust,
            "Estimate": show.numbers(policy.value),
            f"{confidence(results)} interval": show.numbers(*policy.interval or ()),
            "True value": show.numbers(truth.value, truth.stderr, between=" ± ") if truth else None,
            "Chance of best": None if policy.p_best is None else f"{policy.p_best:.0%}",
        }
        return Row(cells, _bar(policy.value, policy.interval, policy.trust))

    explanation = (
        "An ok estimate passed every check that the log allows. A weak one did not, so its interval may "
        "miss. An unsupported policy acts too far from the log to be given a value."
    )
    return Table("Ranking", explanation, [row(*each) for each in enumerate(with_logged(results), 1)])


def _lead_row(results: Results, policy: PolicyResult, show: Printer, group: str | None = None) -> Row:
    lead = lead_over_logged(results, policy)
    cells = {
        "Group": group,
        "Episodes": group and f"{results.log.episodes:,}",
        "Policy": policy.name,
        "Verdict": policy.trust,
        "Estimate": group and show.numbers(policy.value),
        "Lead over logged": show.lead(lead) if lead else None,
        "Chance ahead": f"{lead.probability:.0%}" if lead else None,
    }
    return Row(cells, Bar(lead.value, *lead.interval, policy.trust) if lead else None)


def _leads(results: Results, show: Printer) -> Table:
    explanation = (
        "What each policy would gain over the one that made the log. Both values come from the same "
        "episodes, so some of their noise cancels."
    )
    rows = [_lead_row(results, policy, show) for policy in results.ranked if results.logged]
    return Table("Lead over the logging policy", explanation, rows, reference=0.0)


def _subgroups(results: Results, show: Printer) -> Table:
    explanation = (
        "The same for groups of episodes, by how they start. Each interval holds for its group alone."
    )
    groups = results.subgroups.items()
    rows = [_lead_row(group, policy, show, name) for name, group in groups for policy in with_logged(group)]
    return Table("Subgroups", explanation, rows, reference=0.0)


def _cross_checks(results: Results, show: Printer) -> Table:
    def row(policy: PolicyResult, name: str, found: PolicyResult | CrossCheck, size: str | None) -> Row:
        cells = {
            "Policy": policy.name,
            "Estimator": name,
            "Estimate": show.numbers(found.value),
            f"{confidence(results)} interval": show.numbers(*found.interval or ()),
            "Effective episodes": size,
        }
        return Row(cells, _bar(found.value, found.interval, policy.trust))

    rows = []
    for policy in results.ranked:
        rows += [row(policy, "headline", policy, None)] * bool(policy.cross_checks)
        for name, check in policy.cross_checks.items():
            rows.append(
                row(policy, cross_check_name(name, check), check, f"{check.effective_sample_size:,.0f}")
            )
    explanation = (
        "Weighted and per-decision importance sampling, and the doubly robust estimator. They appear only "
        "where enough logged episodes resemble the policy's own."
    )
    return Table("Cross-checks", explanation, rows)


def _risks(results: Results, show: Printer) -> Table:
    rows = [
        Row({"Policy": policy.name, **risk_cells(show, policy.risk), "Estimator": policy.risk.method})
        for policy in with_logged(results)
        if policy.risk and any(each.risk for each in results)
    ]
    explanation = "A tenth of the episodes earn at most the 10% quantile, and CVaR is the mean of that tenth."
    return Table("Spread of the return", explanation, rows)


def _support(results: Results) -> Table:
    def row(policy: PolicyResult, group: str | None = None) -> Row:
        found = policy.diagnostics
        cells = {
            "Group": group,
            "Policy": policy.name,
            "Verdict": policy.trust,
            "Steps unlike the log": f"{found.unseen_steps:.0%}" if found else None,
            "Effective transitions": f"{found.effective_transitions:,.0f}" if found else None,
            "Findings": " ".join(f"{why[:1].upper()}{why[1:]}." for why in policy.reasons) or "None.",
        }
        return Row(cells)

    explanation = (
        "An estimate rests on logged steps that resemble the policy's own. The effective transitions are "
        f"how many of its own the log's {results.log.transitions:,} are worth."
    )
    rows = list(map(row, results.ranked))
    for name, group in results.subgroups.items():
        rows += [row(policy, name) for policy in group.ranked if own_reasons(results, policy)]
    return Table("Where each policy acts outside the log", explanation, rows)


def _decision(results: Results, show: Printer) -> Iterable[str]:
    """The sentences under the name of the recommended policy."""
    if (pick := results.pick) is None:
        yield "The log supports no estimate. The findings below say what it lacks."
        return
    yield f"Its estimate is {show.numbers(pick.value)} ({show.numbers(*pick.interval or ())})."
    others = [policy.name for policy in results.ranked if policy.value is not None and policy is not pick]
    if others:
        yield f"It is {pick.trust}, and has the highest informative estimate."
    if pick.trust != "ok":
        yield "This estimate is weak, so read the findings below before acting on it."
    leads = [(other, difference(results, pick.name, other)) for other in others[:1] if results.covariance]
    if over_logged := lead_over_logged(results, pick):
        leads.append(("the logging policy", over_logged))
    for other, lead in leads:
        unclear = ", so the log cannot tell the two apart" * (lead.interval[0] <= 0 <= lead.interval[1])
        yield f"Its lead over {other} is {show.lead(lead)}{unclear}."


def to_html(results: Results) -> str:
    environment = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    show = printer_for(results)
    return environment.get_template("page.html").render(
        results=results,
        show=show,
        decision=list(_decision(results, show)),
        tables=[
            *(table(results, show) for table in (_ranking, _leads, _cross_checks, _subgroups, _risks)),
            _support(results),
        ],
        settings={name: str(value) for name, value in results.settings.items() if value is not None},
    )

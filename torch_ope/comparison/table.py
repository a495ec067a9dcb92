"""The terminal's table of representations."""

import shlex

from rich.console import Console

from torch_ope.comparison.results import Candidate, Comparison
from torch_ope.report.terminal import Printer


def _candidate_cells(page: Printer, comparison: Comparison, candidate: Candidate) -> dict[str, str | None]:
    found, best = candidate.measures, comparison.recommended
    gap = comparison.difference(candidate, best) if best and best is not candidate else None
    stderr = f" ± {page.numbers(gap.stderr)}" if gap and gap.stderr is not None else ""

    def cell(name: str, form: str) -> str | None:
        return None if found[name] is None else format(found[name], form)

    return {
        "features": candidate.label,
        "score": "-" if candidate.score is None else f"{candidate.score:.1f}",
        "d": cell("dim", ".0f"),
        "half-width": page.numbers(found["half_width"]),
        "true error": None if found["error"] is None else page.numbers(found["error"]),
        "over first": gap and page.numbers(gap.mean, sign="+") + stderr,
        "seed spread": None if candidate.seed_spread is None else page.numbers(candidate.seed_spread),
        "ok": cell("ok", ".0%"),
        "unsupported": cell("unsupported", ".0%") if found["unsupported"] else None,
        "chi2": cell("chi2", ".3g"),
        "eff. rank": cell("effective_rank", ".0f"),
        "radius": cell("spectral_radius", ".3f"),
        "incomplete": cell("incompleteness", ".3f"),
        "seconds": cell("seconds", ".1f"),
    }


def print_comparison(comparison: Comparison, console: Console | None = None) -> None:
    """Print each candidate's means over the policies and seeds, the recommended one first."""
    page = Printer([row[name] for row in comparison.rows for name in ("value", "truth")], console)
    page.heading(comparison.quantity, comparison.log)
    if sizes := comparison.settings["sizes"]:
        page.say(f"The table is for {max(sizes):,} of those transitions.")
    page.table([_candidate_cells(page, comparison, candidate) for candidate in comparison.candidates])
    if (best := comparison.recommended) is None:
        page.say(
            "None is recommended, since none values any policy. Run evaluate to see what the log lacks.",
            "bold",
        )
    else:
        page.say(
            "Score: the mean rank by imagined rows, verdict, width and held-out checks. Lower is better.",
            "dim",
        )
        if len(comparison.candidates) > 1:
            measure = "true error" if comparison.outcome == "error" else "half-width"
            page.say(f"Over first: the {measure} minus the first row's, paired by policy and seed.", "dim")
        flags = "" if best.ridge is None else f" --ridge {best.ridge:g}"
        flags += "" if best.imagine is None else f" --imagine {str(best.imagine).lower()}"
        page.say(f"Recommended, from the log alone: --features {shlex.quote(best.features)}{flags}", "bold")

"""The terminal's table of representations."""

import shlex

from rich.console import Console

from torch_ope.comparison.results import Candidate, Comparison
from torch_ope.report.terminal import Printer


def _candidate_cells(page: Printer, candidate: Candidate) -> dict[str, str | None]:
    found = candidate.measures

    def cell(name: str, form: str) -> str | None:
        return None if found[name] is None else format(found[name], form)

    return {
        "features": candidate.label,
        "score": "-" if candidate.score is None else f"{candidate.score:.1f}",
        "d": cell("dim", ".0f"),
        "half-width": page.numbers(found["half_width"]),
        "true error": None if found["error"] is None else page.numbers(found["error"]),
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
    page.table([_candidate_cells(page, candidate) for candidate in comparison.candidates])
    if (best := comparison.recommended) is None:
        page.say(
            "None is recommended, since none values any policy. Run evaluate to see what the log lacks.",
            "bold",
        )
    else:
        page.say(
            "Score: the mean rank by verdict, then width and three held-out checks. Lower is better.",
            "dim",
        )
        ridge = "" if best.ridge is None else f" --ridge {best.ridge:g}"
        page.say(f"Recommended, from the log alone: --features {shlex.quote(best.features)}{ridge}", "bold")

"""Progress bars."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TaskID

from torch_ope import ranks
from torch_ope.pairing import check_other_task
from torch_ope.progress import Advance, Stage
from torch_ope.threads import adjust_threads


@contextmanager
def progress_bars(wanted: bool) -> Iterator[Stage]:
    """Show a bar for each stage on standard error, if that is a terminal or a notebook.

    Each report of progress is also a moment to fit the thread count to the machine's load.
    """
    console = Console(stderr=True)
    shown = wanted and not ranks.rank() and (console.is_terminal or console.is_jupyter)
    bars = Progress(console=console, transient=True, disable=not shown)
    tasks: dict[str, TaskID] = {}

    def stage(name: str, size: float) -> Advance:
        # A stage that comes round again, as in a comparison, takes over its old bar.
        if name in tasks:
            bars.reset(tasks[name], total=size)
        else:
            tasks[name] = bars.add_task(name, total=size)

        def advance(done: float) -> None:
            bars.advance(tasks[name], done)
            check_other_task()
            adjust_threads()

        adjust_threads()
        return advance

    with bars:
        yield stage

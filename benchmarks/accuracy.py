"""Error, rank correlation, regret and time, on the suite or on the untuned tasks."""

import numpy as np
from metrics import score, show
from suite import SUITE
from tasks import DISCOUNTED, BaseTask, Places, begin, parser_for
from trials import trial
from untuned import UNTUNED

from torch_ope.linear.horizon import Horizon
from torch_ope.options import EFFORTS

COLUMNS = ("error", "spearman", "regret", "covered", "weak", "unsupported", "seconds")


def measure(task: BaseTask, places: Places, seed: int, episode: bool, **options: str) -> list[float]:
    span = Horizon.of(task.environment.time_limit, None) if episode else DISCOUNTED
    truths, found = task.truths(places, span), trial(task, places, seed, span, **options)
    row = score(found["value"], truths) | {"seconds": found["seconds"]}
    intervals = zip(found["interval"], truths, strict=True)
    row["covered"] = np.mean([ends is not None and ends[0] <= truth <= ends[1] for ends, truth in intervals])
    row |= {trust: found["trust"].count(trust) / len(truths) for trust in ("weak", "unsupported")}
    return [row[column] for column in COLUMNS]


def main() -> None:
    parser = parser_for(__doc__, [*SUITE, *UNTUNED])
    parser.add_argument("--untuned", action="store_true", help="the untuned tasks, in place of the suite")
    parser.add_argument("--episode", action="store_true", help="the episode return, in place of gamma 0.99")
    parser.add_argument("--features")
    parser.add_argument("--effort", choices=EFFORTS, default="default")
    parser.add_argument("--device")
    arguments = parser.parse_args()
    places = begin(arguments)
    names = arguments.tasks or [task.name for task in (UNTUNED if arguments.untuned else SUITE)]
    options = {key: value for key in ("features", "effort", "device") if (value := getattr(arguments, key))}

    show("task", COLUMNS)
    scores = []
    for task in (*SUITE, *UNTUNED):
        if task.name in names:
            scores.append([measure(task, places, s, arguments.episode, **options) for s in arguments.seeds])
            show(task.name, np.mean(scores[-1], 0))
    show("mean", np.mean(scores, (0, 1)))
    if len(arguments.seeds) > 1:
        show("error for each seed", np.mean(scores, 0)[:, 0])


if __name__ == "__main__":
    main()

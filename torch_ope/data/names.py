"""What the arrays and columns of a log are commonly called."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from torch_ope.errors import InputError

_STATE = "obs|observations?|states?|s"
_ID = "(?:_?(?:id|idx|index|num|number))?"
_PATTERNS = {
    "observations": _STATE,
    "next_observations": rf"(?:next|new)_?(?:{_STATE})|(?:{_STATE})_?next|sp",
    "actions": "actions?|acts?|a",
    "rewards": "rewards?|rews?|r",
    "terminals": "(?:is_)?terminal|terminals|terminateds?|terminations?",
    "timeouts": "time_?outs?|(?:timelimit_|is_)?truncateds?|truncations?",
    "dones": "(?:is_)?dones?|episode_terminals",
    "episode": f"(?:episode|ep|eps|trajectory|traj){_ID}",
    "episode_starts": "episode_starts?",
    "env": f"env{_ID}",
    "step": "step|time_?step|step_(?:id|idx|index)|t",
    "propensity": "propensit(?:y|ies)(?:_?scores?)?|pscore",
    "policy_actions": "policy_actions?",
    "policy_probabilities": "policy_prob(?:s|ability|abilities)?",
}
D4RL = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
NAME_THEM = f"Name them as D4RL does ({', '.join(D4RL)}), or map them with --columns"
LABELS = ("env", "episode")
END_FLAGS = ("terminals", "timeouts", "dones")
# No role, but a list of the columns whose numbers are labels. They keep any role that they have.
CATEGORIES = "categories"
_VECTORS = ("observations", "next_observations", "actions", "policy_actions", "policy_probabilities")


@lru_cache(2**14)
def _plain(name: str) -> str:
    """Without case, and with one underscore for each run of spaces and punctuation."""
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _usual(names: list[str], role: str) -> list[str]:
    """One name, or a numbered family in the order of its numbers. D4RL's own name wins over others."""
    if role in names:
        return [role]
    pattern = re.compile(rf"(?:{_PATTERNS[role]})" + (r"(?:_?(\d+))?" if role in _VECTORS else "()"))
    found = [(match[1], name) for name in names if (match := pattern.fullmatch(_plain(name)))]
    # A single letter is a guess, which any fuller name overrules.
    found = [pair for pair in found if len(_plain(pair[1]).rstrip("_0123456789")) > 2] or found
    return [name for _, name in sorted(found, key=lambda pair: int(pair[0] or -1))]


def _given(names: list[str], words: Any) -> list[str | None]:
    """The columns for a name, a pattern or a list of those. None stands for one that matches nothing."""
    found: list[str | None] = []
    for word in map(str, words if isinstance(words, list | tuple) else [words]):
        matches = [name for name in names if name == word] or [
            name
            for name in names
            if (
                fnmatch.fnmatch(name.strip().lower(), word.lower())
                if "*" in word
                else _plain(name) == _plain(word)
            )
        ]
        found += matches or [None]
    return found


def candidates(names: list[str], mapping: Mapping[str, Any]) -> dict[str, list[str | None]]:
    """The columns that each role might have. A column that `mapping` names has no other role."""
    given = {role: _given(names, words) for role, words in mapping.items() if words is not None}
    if "observations" in given and "next_observations" not in mapping:
        following = _given(names, [f"next_{name}" for name in given["observations"]])
        given |= {} if None in following else {"next_observations": following}
    taken = {name for role, found in given.items() if role != CATEGORIES for name in found}
    free = [name for name in names if name not in taken]
    usual: dict[str, list[Any]] = {role: _usual(free, role) for role in _PATTERNS if role not in mapping}
    return {role: found for role, found in (usual | given).items() if found}


def _clash(found: list[str]) -> bool:
    """Whether these are competing names, and not the parts of one vector."""
    stems = {re.sub(r"_?\d+$", "#", _plain(name)) for name in found}
    return len(found) > 1 and not (len(stems) == 1 and stems.pop().endswith("#"))


def roles(names: Iterable[str], mapping: Mapping[str, Any] | None, source: object) -> dict[str, list[str]]:
    """The columns of each role that is present. `mapping` is the user's, in which None leaves a role out."""
    names, mapping = list(names), mapping or {}
    for role in mapping:
        if role not in (known := (*_PATTERNS, CATEGORIES)):
            raise InputError("--columns", f"'{role}' is not a role", f"Use {', '.join(known)}")
    settled = {}
    for role, found in candidates(names, mapping).items():
        if None in found:
            words = mapping[role] if isinstance(mapping[role], list | tuple) else [mapping[role]]
            word = next(word for word in words if None in _given(names, word))
            cause = f"no column matches {word!r} (it has {listed(names)})"
            raise InputError(source, cause, f"Correct '{role}' in --columns")
        settled[role] = columns = [name for name in found if name is not None]
        if len(set(columns)) < len(columns):
            raise InputError(source, f"two of {listed(columns)} have one name", "Rename or remove one")
        derived = role == "next_observations" and "observations" in mapping
        if role not in mapping and not derived and _clash(columns):
            cause = f"any of {listed(columns)} could be its {role}"
            raise InputError(source, cause, f"Choose with --columns '{{{role}: NAME}}'")
    return settled


def with_a_role(found: Mapping[str, list[str]]) -> list[str]:
    """The columns in the result of `roles`, each once."""
    return list(dict.fromkeys(name for names in found.values() for name in names))


def check_required(found: Mapping[str, Any], names: Iterable[str], source: object) -> None:
    """Refuse a log with the columns `names`, if the roles `found` lack one that every log needs."""
    if missing := [role for role in D4RL[:3] if role not in found]:
        raise InputError(source, f"it lacks {', '.join(missing)} (it has {listed(names)})", NAME_THEM)


def listed(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    names = list(names)
    return (", ".join(name[:40] for name in names[:12]) or "nothing") + ", ..." * (len(names) > 12)

"""Functions whose arguments are a dataclass's fields, so that each option is declared once.

Editors, mypy, `help` and the command line all read the names, types and defaults from the dataclass.
"""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any, Concatenate

import docstring_parser


def explanations(kind: Any) -> dict[str, str]:
    """What the `Args` sections of a dataclass and its bases say of each field."""
    texts = (docstring_parser.google.parse(base.__doc__) for base in kind.__mro__[::-1] if is_dataclass(base))
    return {arg.arg_name: " ".join((arg.description or "").split()) for text in texts for arg in text.params}


def _presented(wrapper: Any, kind: Any) -> Any:
    """`wrapper`, with the fields in its signature and docstring in place of its last parameter."""
    own, fields = inspect.signature(wrapper), inspect.signature(kind).parameters
    wrapper.__signature__ = own.replace(parameters=[*list(own.parameters.values())[:-1], *fields.values()])
    lines = (f"    {name}: {text}" for name, text in explanations(kind).items())
    wrapper.__doc__ = "\n".join([inspect.getdoc(wrapper) or "", "", "Args:", *lines])
    return wrapper


def takes[**P, A, R](kind: Callable[P, A]) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Turn a function of one `kind` into a function of the arguments that make one."""

    def decorate(function: Callable[[A], R]) -> Callable[P, R]:
        return _presented(wraps(function)(lambda *args, **options: function(kind(*args, **options))), kind)

    return decorate


def method_takes[**P, S, A](
    kind: Callable[P, A],
) -> Callable[[Callable[[S, A], None]], Callable[Concatenate[S, P], None]]:
    """As `takes`, for an `__init__`."""

    def decorate(method: Callable[[S, A], None]) -> Callable[Concatenate[S, P], None]:
        return _presented(wraps(method)(lambda self, *args, **more: method(self, kind(*args, **more))), kind)

    return decorate

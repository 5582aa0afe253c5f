"""Exception and warning classes, and the formatting of names in messages."""

from collections.abc import Iterable
from itertools import islice


class InputError(ValueError):
    """Invalid data or options. The message names the cause and the fix."""


class ConvergenceWarning(UserWarning):
    """An iterative fit or a sampler stopped before it converged."""


def join_words(words: Iterable[str]) -> str:
    """Join at least one word for a sentence.

    Examples
    --------
    >>> join_words("abc")
    'a, b and c'
    """
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def format_name_list(names: Iterable[object], limit: int = 5) -> str:
    """Quote the first few names for a message.

    Examples
    --------
    >>> format_name_list("abc", limit=2)
    "'a', 'b', ..."
    """
    shown = [repr(str(name)) for name in islice(names, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit)) or "none"

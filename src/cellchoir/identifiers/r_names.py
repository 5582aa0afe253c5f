"""Matching of names that passed through R, whose `read.csv` and `data.frame` apply `make.names` to column names."""

import re
from collections.abc import Collection

from cellchoir.identifiers.text import build_unambiguous_lookup

_INVALID_CHARACTER = re.compile(r"[^\w.]")
_VALID_START = re.compile(r"[^\W\d_]|\.(?!\d)")
_RESERVED_WORD = re.compile(
    r"if|else|repeat|while|function|for|in|next|break|TRUE|FALSE|NULL|Inf|NaN|NA(_(integer|real|complex|character)_)?"
)
_SCIENTIFIC_INTEGER = re.compile(r"\d(\.\d+)?e[+.]\d\d")  # R writes 100000 as 1e+05.


def make_r_name(name: str) -> str:
    """Return what R's `make.names` makes of `name`.

    Examples
    --------
    >>> [make_r_name(name) for name in ("0-A", "CD4+ T", "_x", "NA", "a_b.1")]
    ['X0.A', 'CD4..T', 'X_x', 'NA.', 'a_b.1']
    """
    name = _INVALID_CHARACTER.sub(".", name if _VALID_START.match(name) else f"X{name}")
    return f"{name}." if _RESERVED_WORD.fullmatch(name) else name


def match_r_names(reference: Collection[str], query: Collection[str]) -> dict[str, str]:
    """Map `query` names to the `reference` names of which they are R's spelling, or that are R's spelling of them.

    Ambiguous names are omitted: `CD4..T` may be `CD4+ T` or `CD4- T`.
    """
    originals = _find_originals(reference, query)
    reverse = build_unambiguous_lookup((original, name) for name, original in _find_originals(query, reference).items())
    return reverse | originals


def _find_originals(originals: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Map each of `names` to the only one of `originals` that R would spell so."""
    spellings = [(make_r_name(original), original) for original in originals]
    lookup, all_spellings = build_unambiguous_lookup(spellings), {spelling for spelling, _ in spellings}
    # R appends ".1" to the second of two names that it made equal. Which of them is the original is then unknown.
    collisions = {name.removesuffix(".1") for name in names if name.endswith(".1") and name not in all_spellings}
    matches = {}
    for name in names:
        if _SCIENTIFIC_INTEGER.fullmatch(number := name.removeprefix("X")):
            key = f"X{float(re.sub(r'e[+.]', 'e', number)):.0f}"
        else:
            key = name
        if key in lookup and name not in collisions:
            matches[name] = lookup[key]
    return matches

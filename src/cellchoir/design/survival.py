"""The time and event columns of a survival analysis."""

import pandas as pd

from cellchoir.design.columns import get_sample_column, is_numeric, to_categorical
from cellchoir.errors import InputError, format_name_list

_EVENT_WORDS = dict.fromkeys(("1", "true", "t", "yes", "event", "dead", "death", "deceased", "died", "relapse"), 1.0)
_EVENT_WORDS |= dict.fromkeys(("0", "false", "f", "no", "censored", "alive", "living"), 0.0)


def get_survival_columns(
    samples: pd.DataFrame, time: str, event: str, *, dropped: pd.DataFrame | None = None
) -> tuple[pd.Series, pd.Series]:
    """Return the follow-up times, and 1 for an event or 0 for censoring. R's coding as 2 and 1 is accepted too."""
    times, events = (get_sample_column(samples, name, option="survival", dropped=dropped) for name in (time, event))
    if not is_numeric(times) or (times < 0).any():
        invalid = times[times < 0] if is_numeric(times) else times.dropna().unique()
        raise InputError(
            f"The survival time {time!r} holds {format_name_list(invalid)}; expected non-negative numbers. "
            "Give the columns as TIME,EVENT."
        )
    events = to_categorical(events)
    levels = events.cat.categories
    # cBioPortal writes "1:DECEASED".
    codes = {level: _EVENT_WORDS.get(level.casefold().split(":")[0]) for level in levels}
    if set(levels) == {"1", "2"}:
        codes = {"1": 0.0, "2": 1.0}
    if invalid := [level for level, code in codes.items() if code is None]:
        raise InputError(
            f"The survival event {event!r} holds {format_name_list(invalid)}; expected 1 or true for an event, and 0 "
            "or false for a censored time."
        )
    return times, events.astype("str").map(codes).astype(float)

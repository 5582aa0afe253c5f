"""The assumed role of a sample column as a confounder. Data alone cannot show whether it is a cause or an effect."""

import re
from typing import Literal

import pandas as pd

from cellchoir.design.columns import is_numeric
from cellchoir.design.donors import DONOR_COLUMN

type Role = Literal["technical", "demographic", "consequence"]

# In the order in which they discredit an association.
ROLES: tuple[Role, ...] = ("technical", "demographic", "consequence")
_TECHNICAL_GROUPS = (
    r"batch\w*|lane|pool|run|plate|well|chip|flow ?cell|channel|experiment|site|cent(er|re)|hospital|lab|laboratory"
    r"|institut\w+|study|cohort|dataset|project|operator|technician|kit|chemistry|assay|platform|protocol|instrument"
    r"|sequencer|library|orig ident|suspension|preservation|brain ?bank"
)
_TECHNICAL = re.compile(
    rf"\b({_TECHNICAL_GROUPS}|technical|date|seq|sequencing|processing|prep|storage|frozen|rin|dv|pmi|post ?mortem"
    r"|ischemic time|viability|depth|reads?|umis?|saturation|mito\w*|mt|ribo\w*|doublets?"
    r"|n (counts?|genes|features?))\b"
)
_BATCH = re.compile(rf"(.* )?({_TECHNICAL_GROUPS})( (id|no|number|code))?")
_DEMOGRAPHIC = re.compile(r"\b(age|sex|gender|race|ethnic\w*|ancestry|bmi|smok\w+|strain|development stage)\b")
_CLINICAL = re.compile(
    r"\b(condition|disease|diagnos\w+|a?etiology|stage|grade|severity|score|outcome|treatment|dose|status|genotype"
    r"|visit|day|week|time\w*|group|type|subtype|cluster|tissue|region)\b"
)
_CONDITION = re.compile(
    r"\b(condition|disease|diagnosis|a?etiology|phenotype|severity|stim|stimulation|case control)\b"
    r"|^(sample |study )?(group|status|label|class)$"
)
_MIN_BATCH_COUNT = 3


def assign_role(column: pd.Series) -> Role:
    """Classify a column by its name. With an unknown name, three or more groups named like B1, B2, B3 are batches."""
    name = _split_words(column.name)
    if _TECHNICAL.search(name):
        return "technical"
    if _DEMOGRAPHIC.search(name) or DONOR_COLUMN.fullmatch(str(column.name)):
        return "demographic"
    if is_numeric(column) or _CLINICAL.search(name):
        return "consequence"
    levels = column.dropna().unique()
    is_numbered = all(re.search(r"\d|^[A-Z]$", str(level)) for level in levels)
    return "technical" if is_numbered and len(levels) >= _MIN_BATCH_COUNT else "consequence"


def is_batch_name(name: object) -> bool:
    """Return whether a column's name says that its values label batches, so that numbers in it are no quantity."""
    return bool(_BATCH.fullmatch(_split_words(name)))


def is_condition_name(name: object) -> bool:
    """Return whether a column's name says that it classifies the condition under study."""
    return bool(_CONDITION.search(_split_words(name)))


def _split_words(name: object) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))).lower()

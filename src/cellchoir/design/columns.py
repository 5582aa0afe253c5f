"""Look up sample-level columns, as quantities or as categories."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.columns import require_column
from cellchoir.identifiers.text import MISSING_VALUES
from cellchoir.io.tables.numbers import is_number

type Columns = str | Sequence[str]


def normalize_column_names(columns: Columns | None) -> list[str]:
    """Take one name, several or none, each once."""
    if columns is None:
        return []
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))


def get_sample_column(
    samples: pd.DataFrame, name: str, *, option: str, dropped: pd.DataFrame | None = None
) -> pd.Series:
    """Return a column with blanks and infinities as missing. `dropped` explains a column that was not kept."""
    if not isinstance(name, str):
        hint = " To remove several columns, use regress_out (--regress-out)." * (option == "batch")
        raise InputError(f"{option} is {name!r}; expected the name of one column.{hint}")
    if name == "sample" and name not in samples:
        return to_categorical(samples.index.to_series(name=name))
    if name not in samples and dropped is not None and name in _list_varying_columns(dropped):
        raise InputError(
            f"Column {name!r} varies within a sample, but {option} needs one value per sample. "
            "Choose a sample-level column, or a sample column that tells these values apart."
        )
    require_column(samples.columns, name, option=option, where="The table of samples")
    column = samples[name]
    if is_numeric(column):
        return column.astype(float).where(lambda values: np.isfinite(values))
    groups = to_categorical(column)
    words = [level for level in groups.cat.categories if not is_number(level)]
    n_numbers = len(groups.cat.categories) - len(words)
    # A quantity with a stray word, as in an age of ">89", would make a group of nearly every value.
    if option in ("covariate", "adjust") and words and n_numbers > max(3 * len(words), groups.count() / 3):
        raise InputError(
            f"Column {name!r} holds numbers, but also {format_name_list(words)}. Replace those by numbers or leave "
            "them empty. If its values are groups, give them all names that are not numbers."
        )
    return groups


def _list_varying_columns(dropped: pd.DataFrame) -> list[str]:
    return ["cell_type", "n_cells", *dropped.loc[dropped["kind"] == "column", "name"]]


def get_covariate_column(
    samples: pd.DataFrame, name: str, *, dropped: pd.DataFrame | None = None, is_declared: bool = False
) -> pd.Series:
    """Return a covariate, refusing one that cannot be tested. `is_declared` says that it is known to hold groups."""
    column = get_sample_column(samples, name, option="categorical" if is_declared else "covariate", dropped=dropped)
    values = column.dropna()
    if values.nunique() < 2 or len(values) < 3:
        raise InputError(
            f"Covariate {name!r} has too few values to compare ({format_name_list(values.unique())} in "
            f"{len(values)} samples). Leave it out."
        )
    if not is_numeric(column) and values.is_unique:
        raise InputError(
            f"Covariate {name!r} has another value in every sample ({format_name_list(values)}), so it forms no "
            "groups. Name a column of groups such as the condition, or store this one as numbers."
        )
    return column


def is_numeric(column: pd.Series) -> bool:
    """Say whether a column holds quantities. Categories and true or false are groups."""
    return bool(column.dtype.kind in "iuf")


def format_level(level: object) -> str:
    """Return the name of a level. An integer has the same name when it is stored as a float."""
    if isinstance(level, float):
        return str(int(level)) if level.is_integer() else f"{level:g}"
    return str(level).strip()


def to_categorical(column: pd.Series) -> pd.Series:
    """Read a column as text categories, in their stored order if they have one."""
    categories = column.astype("category").cat.remove_unused_categories()
    names = list(map(format_level, categories.cat.categories))
    if len(set(names)) < len(names) and is_numeric(column):
        names = list(map(str, categories.cat.categories))
    # As in a table that is read from a file, a dash is a value: the opposite of "+".
    levels = [name for name in dict.fromkeys(names) if name == "-" or name not in MISSING_VALUES]
    codes = np.append(pd.Index(levels).get_indexer(names), -1)[categories.array.codes]
    return pd.Series(pd.Categorical.from_codes(codes, pd.Index(levels, dtype="str")), column.index, name=column.name)

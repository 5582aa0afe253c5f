"""Tables of ligand-receptor pairs."""

import pandas as pd

from cellchoir.errors import InputError, format_name_list
from cellchoir.identifiers.columns import normalize_column_name
from cellchoir.identifiers.text import MISSING_VALUES, format_labels
from cellchoir.io.tables.samples import TableSource, read_text_table

# The column names of LIANA, CellTalkDB, FANTOM5, OmniPath and NicheNet, in order of preference.
_COLUMN_NAMES = [
    *((f"ligand{suffix}", f"receptor{suffix}") for suffix in ("complex", "", "genesymbol", "symbol", "approvedsymbol")),
    ("sourcegenesymbol", "targetgenesymbol"),
    ("from", "to"),
]


def read_ligand_receptor_pairs(source: TableSource) -> pd.DataFrame:
    """Read the distinct pairs into the columns `ligand` and `receptor`. Subunits stay joined by `_`."""
    table, name, _ = read_text_table(source, "the ligand-receptor table")
    columns = {normalize_column_name(key): column for key, column in table.items()}
    keys = next((keys for keys in _COLUMN_NAMES if columns.keys() >= set(keys)), None)
    if keys is None:
        raise InputError(
            f"{name}: needs the columns 'ligand' and 'receptor'. Found: {format_name_list(filter(None, table))}."
        )
    ligands, receptors = ([label.strip() for label in format_labels(columns[key])] for key in keys)
    pairs = pd.DataFrame({"ligand": ligands, "receptor": receptors}, dtype="str")
    if len(incomplete := pairs[pairs.isin(MISSING_VALUES).any(axis="columns")]):
        row = format_name_list(incomplete.iloc[0])
        raise InputError(f"{name}: the row {row} lacks a ligand or a receptor. Complete or remove it.")
    return pairs.drop_duplicates(ignore_index=True)

from pathlib import Path

import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.results.format1 import add_exclusion_codes

STORED = Path(__file__).parents[1] / "stored" / "format1"


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("not variable", "not_variable"),
        ("not variable in no counts", "not_variable"),
        ("background: a marker of not variable", "ambient_rna"),
        ("fewer than 25 cells in cohort 1", "too_few_cells"),
        ("fewer than 4 samples have 25 or more cells", "too_few_samples"),
        ("fewer than 5 reference cells", "not_identified"),
        ("fewer than 15 variable genes of its own", "too_few_genes"),
        ("has no value in any view", "no_profiles"),
        ("has no value in 'study'", "unlabelled"),
        ("a message of no release", "other"),
    ],
)
def test_a_format_1_reason_gives_its_code(reason, expected):
    assert add_exclusion_codes(pd.DataFrame({"kind": ["gene"], "reason": [reason]}))["code"].tolist() == [expected]


@pytest.mark.parametrize("directory", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_every_stored_exclusion_has_a_specific_code(directory):
    result = cc.load(directory)
    dropped = result.uns["dropped"] if directory.name == "pseudobulk" else result.dropped
    assert "other" not in set(dropped["code"])

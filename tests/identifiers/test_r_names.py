import pytest

from cellchoir.identifiers.labels import match_labels
from cellchoir.identifiers.r_names import make_r_name
from cellchoir.identifiers.samples import match_samples

# The output of make.names in R 4.2.2, in a UTF-8 locale.
R_NAMES = {"0-A": "X0.A", "a b": "a.b", "_x": "X_x", ".1a": "X.1a", "if": "if.", "NA": "NA.", "": "X", "é-1": "é.1"}
R_NAMES |= {"a_b": "a_b", "..1": "..1", "001": "X001", "TRUE": "TRUE."}


def test_names_agree_with_r():
    assert {name: make_r_name(name) for name in R_NAMES} == R_NAMES


def test_samples_match_in_either_direction():
    pairs = {"0-A": "X0.A", "S 1": "S.1", "S-1-1": "S.1.1", "17": "X17", "S2": "S2", "100000": "1e+05"}
    assert match_samples(pairs.values(), pairs) == pairs
    assert match_samples(pairs, pairs.values()) == {altered: name for name, altered in pairs.items()}


@pytest.mark.parametrize(
    ("reference", "query"),
    [
        (["CD4+ T", "CD4- T"], ["CD4..T"]),
        (["CD4+ T"], ["CD4..T", "CD4..T.1"]),
        (["CD4+ T"], ["CD4- T"]),
        (["1"], ["X01"]),
    ],
)
def test_ambiguous_spellings_stay_unmatched(reference, query):
    assert match_labels(reference, query) == match_labels(query, reference) == {}

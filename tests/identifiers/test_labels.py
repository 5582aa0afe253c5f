import pandas as pd
import pytest

from cellchoir.errors import InputError
from cellchoir.identifiers.labels import match_labels, translate_labels
from cellchoir.identifiers.maps import NameMaps
from cellchoir.io.tables.mappings import read_name_maps


def test_exact_then_map_then_case():
    label_map = {"B": "T cell", "CD4": "T cell", "cd8": "t cell", "Mono": "absent"}
    found = match_labels(
        ["B", "T cell", "NK"], ["B", "CD4", "CD8", " nk", "Mono", "DC"], maps=NameMaps.from_labels(label_map)
    )
    assert found == {"B": "B", "CD4": "T cell", "CD8": "T cell", " nk": "NK"}


def test_ambiguous_case_is_left_unmatched():
    assert match_labels(["a1", "A1"], ["A1", "a1 "]) == {"A1": "A1"}
    assert match_labels(["A1"], ["A1", "a1"]) == {"A1": "A1"}


def test_signs_tell_labels_apart_and_kinds_of_space_do_not():
    assert match_labels(["CD4+ T"], ["CD4- T", "CD4+\xa0T"]) == {"CD4+\xa0T": "CD4+ T"}


def test_one_to_one_pairs_work_in_reverse_while_both_labels_are_free():
    label_map = {"CD19+": "B", "CD4": "T", "CD8": "T", "NK": "killer"}
    found = match_labels(
        ["CD19+", "CD4", "CD8", "NK"], ["b", "T", "killer", "NK"], maps=NameMaps.from_labels(label_map)
    )
    assert found == {"b": "CD19+", "NK": "NK"}


def test_a_study_column_restricts_the_rows_of_a_label_map(tmp_path):
    table = pd.DataFrame({"Study": ["A", "B"], "label": "0", "cell_type": ["T", "b cell"]})
    table.to_csv(tmp_path / "map.csv", index=False)
    for source in (table, tmp_path / "map.csv"):
        maps = read_name_maps(label_map=source)
        assert translate_labels(["0", "NK"], ["B cell"], maps=maps, study="b") == {"0": "B cell", "NK": "NK"}
        assert translate_labels(["0"], [], maps=maps, study="A") == {"0": "T"}
        with pytest.raises(InputError, match="no row for study 'C'"):
            maps.get_label_map("C")
        with pytest.raises(InputError, match="maps '0' to both"):
            maps.get_label_map()

import pytest

from cellchoir.identifiers.sources import derive_names_from_paths


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["a/S1.genes.results", "a/S2.sorted.bam"], ["S1", "S2"]),
        (["S1/counts.txt", "S2/counts.txt"], ["S1", "S2"]),
        (["S1/star/Aligned.out.bam", "S2/star/Aligned.out.bam"], ["S1", "S2"]),
        ([r"C:\runs\S1.bam", r"C:\runs\S2.bam"], ["S1", "S2"]),
        (["A/outs/filtered_feature_bc_matrix", "B/outs/filtered_feature_bc_matrix"], ["A", "B"]),
        (["data/x.h5ad", "data/x.zarr"], ["data/x.h5ad", "data/x.zarr"]),
    ],
)
def test_names_are_the_part_of_the_path_that_differs(paths, expected):
    assert derive_names_from_paths(paths) == expected

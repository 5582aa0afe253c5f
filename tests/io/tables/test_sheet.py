"""Whatever a file holds, each reader gives a result or an InputError."""

import random
from contextlib import suppress

import numpy as np
import pytest

from cellchoir.errors import InputError
from cellchoir.io.tables.bulk import read_bulk
from cellchoir.io.tables.gene_sets import read_gene_sets
from cellchoir.io.tables.mappings import read_mapping
from cellchoir.io.tables.samples import read_gene_lengths, read_sample_table

SEEDS = [
    "gene\tLength\tS1\tS2\nACTB\t900\t1\t2.5\nCD3E\t80\t30\t4\n__no_feature\t1\t5\t6\n",
    "sample,group,share\nS1,ill,12%\nS2,well,0.5\n",
    "source;target;weight\np53;ACTB;1,5\np53;CD3E;-2\n",
    "N_unmapped\t1\t1\t1\nACTB\t9\t4\t5\n",
    "Name\tLength\tNumReads\nACTB\t900\t3\nCD3E\t0\t0\n",
    "ACTB\t5\nCD3E\t7\n",
]
FRAGMENTS = [
    *"\t\t\n\n\r,;\" '#%-.0\0é²٣",
    "",
    "NA",
    "inf",
    "1e999",
    "9" * 400,
    "gene",
    "Total",
    "S1",
    "length",
    "True",
]


def generate_damaged_table(rng):
    text = rng.choice(SEEDS)
    for _ in range(rng.randint(1, 5)):
        index = rng.randrange(len(text) + 1)
        text = text[:index] + rng.choice(FRAGMENTS) + text[index + rng.choice([0, 0, 1, 4, 12]) :]
    return text.encode(rng.choice(["utf-8"] * 6 + ["utf-16", "cp1252"]), "replace")[: rng.choice([None] * 9 + [31])]


def check_bulk(path):
    bulk = read_bulk(path, transcripts={"ACTB": "A", "CD3E": "A"} if b"NumReads" in path.read_bytes() else None)
    assert bulk.values.size
    assert np.isfinite(bulk.values.to_numpy()).all()
    assert bulk.values.columns.is_unique
    assert bulk.genes.index.equals(bulk.values.columns)


def read_known_samples(path):
    assert read_sample_table(path, known=["S1", "S2"]).index.is_unique


@pytest.mark.parametrize(
    "read", [check_bulk, read_sample_table, read_known_samples, read_mapping, read_gene_lengths, read_gene_sets]
)
def test_damaged_tables(tmp_path, read):
    rng = random.Random(0)
    for _ in range(120):
        path = tmp_path / rng.choice(["table.txt", "table.csv", "table.gmt"])
        path.write_bytes(generate_damaged_table(rng))
        with suppress(InputError):
            read(path)

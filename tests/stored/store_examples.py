"""Write the examples that the current format lacks: `python tests/stored/store_examples.py [DIRECTORY]`."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import cellchoir as cc
from cellchoir.results.store import FORMAT_VERSION


def build_examples():
    """Yield a small result of every kind."""
    columns = {"cell_type": "cell_type"}
    atlas = cc.simulate.simulate_atlas(
        n_samples=12, n_cell_types=3, n_genes=120, n_cells=30, missing=0, states=True
    ).atlas
    atlas.obs["site"] = np.where(pd.factorize(atlas.obs["sample"], sort=True)[0] % 4 < 2, "north", "south")
    yield (profiles := cc.pseudobulk(atlas, sample="sample", **columns))
    options = {"sample": "sample", "covariate": ["condition"], "n_factors": 2, **columns}
    pairs = pd.DataFrame({"ligand": atlas.var_names[-5:], "receptor": atlas.var_names[-10:-5]})
    yield (model := cc.find_programs(atlas, ligand_receptor=pairs, **options))
    yield cc.project(model, atlas, classify="condition")
    yield cc.assess_stability(model, n_refits=2)
    yield cc.cell_states(model, atlas, state="state")
    yield cc.compare_studies(cc.find_programs(atlas, study="site", **options))
    yield cc.tucker(model, profiles)

    bulk, samples = atlas.to_df().groupby(atlas.obs["sample"]).sum(), model.samples[["condition"]]
    yield cc.map_bulk(model, bulk, metadata=samples, covariate="condition")
    yield cc.deconvolve(atlas, bulk, programs=model, metadata=samples, covariate="condition", **columns)
    tissue = cc.simulate.simulate_slides(n_slides=4, n_spots=100, n_genes=120)
    yield cc.map_spatial(tissue.signatures, tissue.slides, proportions="proportions", covariate="condition")

    mixtures = cc.simulate.simulate_mixtures(n_genes=120, n_markers=10)
    truth = mixtures.cell_fractions
    yield (weights := cc.cell_weights(mixtures.reference, mixtures.bulk, truth, **columns))
    yield cc.compare_weights(weights, pd.DataFrame({"group": ["a", "b"] * 6}, mixtures.bulk.index))
    yield cc.benchmark(mixtures.reference, bulk=mixtures.bulk, truth=truth, method="choir", **columns)
    yield cc.score_fractions(cc.deconvolve(mixtures.reference, mixtures.bulk, **columns), truth)


if __name__ == "__main__":
    directory = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name(f"format{FORMAT_VERSION}")
    for result in build_examples():
        if not (directory / result.KIND).exists():
            result.save(directory / result.KIND)

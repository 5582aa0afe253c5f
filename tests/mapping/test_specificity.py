import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import cellchoir as cc

GENES = pd.Index([f"G{index}" for index in range(1000)])


def make_study(seed, sample_count=60):
    """The disease moves every gene, in the same way in each study, and highly expressed genes upwards."""
    rng, levels = np.random.default_rng(seed), np.linspace(4, 12, len(GENES))
    effects = np.random.default_rng(99).normal(0.1 * (levels - 8), 0.4)
    effects[100:900:20] = 1.5
    is_case = np.arange(sample_count) % 2
    logs = levels + np.outer(is_case, effects) + rng.normal(0, 0.5, (sample_count, len(GENES)))
    obs = pd.DataFrame({"condition": np.where(is_case, "disease", "control")}).rename(index=f"S{seed}_{{}}".format)
    return AnnData(logs, obs, pd.DataFrame(index=GENES))


def draw_signatures(genes, count, size, *, signed=True):
    rng = np.random.default_rng(0)
    targets = np.concatenate([rng.choice(genes, size, replace=False) for _ in range(count)])
    weights = rng.normal(size=len(targets)) if signed else 1.0
    return pd.DataFrame({"source": np.repeat(np.arange(count), size), "target": targets, "weight": weights})


@pytest.mark.parametrize(("genes", "signed"), [(GENES, True), (GENES[800:], False)])
def test_random_signatures_separate_the_groups_but_are_not_specific(genes, signed):
    signatures = draw_signatures(genes, 200, 30, signed=signed)
    tests = cc.map_bulk(signatures, [make_study(1), make_study(2)], covariate="condition").tests
    assert (tests.query("study != 'combined'")["p_adjusted"] < 0.05).mean() > 0.5
    assert (tests["p_specificity"] < 0.05).groupby(tests["study"]).mean().between(0.02 * signed, 0.09).all()


def test_the_p_value_is_the_rank_among_explicit_random_signatures():
    study = make_study(1)[:, ::7].copy()  # One stratum.
    tests = cc.map_bulk(draw_signatures(study.var_names, 400, 10, signed=False), study, covariate="condition").tests
    assert (tests["p_specificity"] - tests["effect"].abs().rank(ascending=False, pct=True)).abs().mean() < 0.06


def test_the_summary_claims_only_a_specific_signature_and_the_seed_fixes_the_draws():
    planted = pd.DataFrame({"source": "planted", "target": GENES[100:900:20]})
    result = cc.map_bulk(planted, make_study(1), covariate="condition")
    assert result.tests["p_specificity"].item() < 0.005
    assert "planted is higher in disease" in repr(result)
    abundant = pd.DataFrame({"source": "abundant", "target": GENES[900::3]})
    result = cc.map_bulk(abundant, make_study(1), covariate="condition")
    assert result.tests["p_adjusted"].item() < 1e-6
    assert "no transfer is shown" in repr(result)
    reordered = cc.map_bulk(abundant, make_study(1)[:, ::-1].copy(), covariate="condition")
    assert reordered.tests["p_specificity"].item() == pytest.approx(result.tests["p_specificity"].item(), abs=0.02)


def test_the_heart_failure_consensus_is_specific(public_data):
    consensus = pd.read_csv(public_data / "atlas/reheat_signature/consensus_signature.tsv.gz", sep="\t")
    sets = consensus.nsmallest(500, "rank").rename(columns={"gene": "target", "mean_t": "weight"})[["target", "weight"]]
    bulk = public_data / "atlas/heart_bulk_magnet/bulk.h5ad"
    assert cc.map_bulk(sets.assign(source="ReHeaT"), bulk, covariate="condition").tests["p_specificity"].item() < 0.01

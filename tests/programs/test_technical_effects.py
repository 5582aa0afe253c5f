from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import cellchoir as cc
from cellchoir.programs.diagnostics import diagnose


def test_normal_scores_of_few_samples_seem_to_rest_on_one_at_the_nominal_rate():
    model = cc.fit_programs(cc.simulate.simulate_views(n_samples=6).views, n_factors=1)
    scores = pd.DataFrame(np.random.default_rng(0).normal(size=(6, 4000)), model.scores.index)
    flags = diagnose(replace(model, scores=scores))["flags"]
    assert flags.eq("rests on one sample").mean() == pytest.approx(0.05, abs=0.012)

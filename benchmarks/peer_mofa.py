"""mofapy2 as the paper ran it: ARD on the weights, no spike-and-slab, its default convergence."""

import contextlib
import io
import warnings

import numpy as np
import pandas as pd
from mofapy2.run.entry_point import entry_point


def fit_mofa(views, n_factors, *, studies=None, seed=0):
    """Fit {name: samples x genes DataFrame}, all with the same rows, and return (scores, loadings) as arrays.

    Scores are samples x factors in the views' row order. Loadings are genes x factors, stacked over the views.
    With `studies` (one label per sample) this is the grouped model, with ARD on the factors too.
    """
    n_samples = len(next(iter(views.values())))
    codes = np.zeros(n_samples, dtype=int) if studies is None else pd.factorize(studies)[0]
    groups = [np.flatnonzero(codes == code) for code in range(codes.max() + 1)]
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        mofa = entry_point()
        mofa.set_data_options(scale_views=False, center_groups=True, use_float32=True)
        mofa.set_data_matrix(
            [[view.to_numpy()[rows] for rows in groups] for view in views.values()],
            likelihoods=["gaussian"] * len(views),
        )
        mofa.set_model_options(
            factors=n_factors, spikeslab_weights=False, ard_weights=True, ard_factors=len(groups) > 1
        )
        mofa.set_train_options(convergence_mode="fast", seed=seed, quiet=True)
        mofa.build()
        mofa.run()
    scores = np.empty((n_samples, n_factors))
    scores[np.concatenate(groups)] = mofa.model.nodes["Z"].getExpectation()
    return scores, np.vstack(mofa.model.nodes["W"].getExpectation())

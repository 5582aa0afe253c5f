"""MOFA-FLEX with a normal likelihood. It needs PyTorch, so it runs in the interpreter that MOFAFLEX_PYTHON names."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

PYTHON = os.environ.get("MOFAFLEX_PYTHON")


def fit_mofaflex(views, n_factors):
    """Take and return what `fit_mofa` does, for one study."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "views.npz"), *(view.to_numpy() for view in views.values()))
        subprocess.run([PYTHON, "-P", __file__, str(n_factors)], cwd=directory, check=True, capture_output=True)
        with np.load(Path(directory, "fit.npz")) as fit:
            return fit["scores"], fit["loadings"]


def _fit_saved_views(n_factors):
    import anndata
    import mofaflex
    import pandas as pd

    views = {}
    for name, values in np.load("views.npz").items():
        table = pd.DataFrame(values, dtype="float32").rename(index=str).add_prefix(f"{name}_").dropna(how="all")
        views[name] = anndata.AnnData(table - table.mean())
    model = mofaflex.MOFAFLEX(
        {"group": views},
        mofaflex.DataOptions(scale_per_group=False, plot_data_overview=False, remove_constant_features=False),
        mofaflex.ModelOptions(n_factors=n_factors, likelihoods="Normal"),
        mofaflex.TrainingOptions(device="cpu", lr=0.02, seed=0, save_path=False),
    )
    scores = model.get_factors(ordered=False)["group"].reindex(map(str, range(len(values))), fill_value=0)
    # MOFA-FLEX scales the views, so each view's loadings get the factor that fits its values best.
    loadings = []
    for name, weights in ((name, model.get_weights(ordered=False)[name]) for name in views):
        w, y = weights[views[name].var_names].to_numpy().T, views[name].X
        fitted = scores.loc[views[name].obs_names].to_numpy() @ w.T
        loadings.append(w * np.vdot(fitted, y) / max(np.vdot(fitted, fitted), 1e-12))
    np.savez("fit.npz", scores=scores.to_numpy(), loadings=np.vstack(loadings))


if __name__ == "__main__":
    _fit_saved_views(int(sys.argv[1]))

"""Models in the HDF5 layout of MOFA2, mofapy2 and mofax."""

import logging
import string
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import h5py
import numpy as np
import pandas as pd

from cellchoir.aggregation.studies import ONE_STUDY
from cellchoir.design.metadata import join_metadata
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import concat_exclusions, tabulate_exclusions
from cellchoir.factor_model.model import FactorModel, name_factors, tabulate_variance
from cellchoir.io.single_cell.formats import wrap_read_errors
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.results.staging import create_staging_directory
from cellchoir.stats.variance_explained import compute_sums_of_squares
from cellchoir.views.kinds import EXPRESSION

_logger = logging.getLogger(__name__)
_KINDS = "cellchoir_view_kinds"  # This attribute also marks a file as ours, and its names as escaped.
_SAFE = " " + string.punctuation.replace("%", "").replace("/", "")
_GROUP = "group"
_R_MISSING = -(2**31)
_OPTIONS = {"ard_factors": "True", "ard_weights": "True", "spikeslab_factors": "False"}


def export_mofa(model: FactorModel, path: FilePath, *, force: bool = False) -> None:
    """Write a model as a MOFA file, with studies as its groups.

    HDF5 keys cannot hold `/` and R reads only ASCII, so names are escaped as in a URL: `T/NK` becomes `T%2FNK`.

    Raises
    ------
    InputError
        If the model has no factor, or the file exists. `force` replaces an earlier export, and nothing else.
    """
    if not isinstance(model, FactorModel):
        raise InputError(f"A {type(model).__name__} is not a model. Give what `programs` or `fit_programs` made.")
    if model.scores.columns.empty:
        raise InputError("The model has no factor to export. Fit it with a set number of factors (--factors).")
    target = Path(path).resolve()
    if target.exists() and not (force and _is_cellchoir_export(target)):
        raise InputError(f"{path} exists. Name a new file; force replaces only one that cellchoir exported.")
    if not model.study_variance[model.scores.columns].sum().is_monotonic_decreasing:
        _logger.warning("MOFA2 renumbers these factors unless you call load_model with sort_factors = FALSE.")
    with create_staging_directory(target) as workspace:
        with h5py.File(workspace / "new", "w", locking=False) as file:
            file.update(_build_datasets(model))
            file.attrs[_KINDS] = _encode_names(model.view_kinds.values())
        (workspace / "new").replace(target)


def _is_cellchoir_export(path: Path) -> bool:
    if not h5py.is_hdf5(path):
        return False
    with h5py.File(path) as file:
        return _KINDS in file.attrs


def _escape_name(name: object) -> str:
    return "%2E" if name == "." else quote(str(name), safe=_SAFE)


def _encode_names(names: Iterable[object]) -> np.ndarray:
    return np.array([_escape_name(name) for name in names], dtype="S")


def _build_datasets(model: FactorModel) -> dict[str, Any]:
    views, studies = list(model.view_kinds), model.centres.columns
    datasets: dict[str, Any] = {"views/views": _encode_names(views), "groups/groups": _encode_names(studies)}
    datasets |= {f"model_options/{name}": np.bytes_(value) for name, value in _OPTIONS.items()}
    datasets["model_options/spikeslab_weights"] = np.bytes_(str(model.has_sparse_loadings))
    datasets["model_options/likelihoods"] = _encode_names(["gaussian"] * len(views))
    datasets["training_stats/elbo"] = model.elbo
    datasets["training_stats/number_factors"] = np.full(len(model.elbo), float(model.scores.shape[1]))
    for view in views:
        datasets[f"features/{_escape_name(view)}"] = _encode_names(model.loadings.loc[view].index)
        datasets[f"expectations/W/{_escape_name(view)}"] = model.loadings.loc[view].to_numpy().T
    for study in studies:
        group, samples = _escape_name(study), model.studies.index[model.studies == study]
        datasets[f"samples/{group}"] = _encode_names(samples)
        datasets[f"expectations/Z/{group}"] = model.scores.loc[samples].to_numpy().T
        percent = 100 * model.study_variance.loc[study].loc[views].to_numpy()
        datasets[f"variance_explained/r2_per_factor/{group}"] = percent[:, :-1]
        datasets[f"variance_explained/r2_total/{group}"] = percent[:, -1]
        # MOFA reserves these two columns.
        table = model.samples.loc[samples].rename(columns={name: f"{name}_original" for name in ("sample", _GROUP)})
        for name, column in table.assign(sample=samples, group=study).items():
            is_number = column.dtype.kind in "iuf"
            values = column.astype(float).to_numpy() if is_number else _encode_names(column.astype("str").fillna(""))
            datasets[f"samples_metadata/{group}/{_escape_name(name)}"] = values
        for view in views:
            datasets[f"data/{_escape_name(view)}/{group}"] = model.centred(view).reindex(samples).to_numpy()
            datasets[f"intercepts/{_escape_name(view)}/{group}"] = model.centres.loc[view][study].to_numpy()
    return datasets


@dataclass(frozen=True)
class _MofaContents:
    """What a MOFA file stores of a model."""

    scores: pd.DataFrame
    loadings: pd.DataFrame
    centres: pd.DataFrame
    views: dict[str, pd.DataFrame]
    view_kinds: dict[str, str]
    samples: pd.DataFrame
    studies: pd.Series
    elbo: np.ndarray


def read_mofa(path: FilePath, metadata: TableSource | None) -> FactorModel:
    """Read a MOFA file as `import_mofa` describes."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. Give the .hdf5 file of a MOFA model.")
    with wrap_read_errors(str(path)), h5py.File(path) as file:
        if "expectations/W" not in file or "data" not in file:
            raise InputError(f"{path} is not a MOFA model with its data. Save the model with save_data set to true.")
        if others := set(_decode_names(file.get("model_options/likelihoods", []))) - {"gaussian"}:
            raise InputError(
                f"{path} has a view with the likelihood {format_name_list(others)}. Fit Gaussian views only."
            )
        contents = _read_contents(file, unquote if _KINDS in file.attrs else str)
    scores, loadings, centres = contents.scores.dropna(), contents.loadings, contents.centres
    if not contents.scores.index.is_unique or not loadings.index.is_unique:
        raise InputError(f"{path} repeats a sample, or a feature within a view. Fit it with distinct names.")
    unscored = contents.scores.index.drop(scores.index)
    excluded = tabulate_exclusions("sample", unscored, "has no scores in the file", "missing_values")
    samples, unused = join_metadata(contents.samples.loc[scores.index], metadata)
    studies = contents.studies.loc[scores.index]
    views = {name: table.loc[scores.index].dropna(how="all") for name, table in contents.views.items()}
    settings = {"n_factors": scores.shape[1], "study": _GROUP if studies.nunique() > 1 else None, "batch": None}

    # The noise comes from the residuals, and each posterior precision from the means of all other parameters.
    z, study_names = scores.to_numpy(), centres.columns
    member = (studies.to_numpy() == study_names.to_numpy()[:, None]).astype(float)  # Studies x samples.
    prior = member.sum(axis=1, keepdims=True) / np.maximum(member @ z**2, 1e-12)
    score_precision, loading_precision, noise, sums = member.T @ prior, [], [], []
    for view, table in views.items():
        w = loadings.loc[view].to_numpy()
        y = table.reindex(scores.index).to_numpy() - centres.loc[view][studies].to_numpy().T
        sums.append([compute_sums_of_squares(y[rows], z[rows], w) for rows in member > 0])
        is_observed, squares = np.isfinite(y), member @ np.nan_to_num((y - z @ w.T) ** 2)
        tau = np.divide(member @ is_observed, squares, out=np.full(squares.shape, np.nan), where=squares > 0)
        weights = is_observed * (member.T @ np.nan_to_num(tau))
        score_precision = score_precision + weights @ w**2
        loading_precision.append(weights.T @ z**2 + 1 / np.maximum((w**2).mean(axis=0), 1e-12))
        noise.append(tau.T)
    variance, total_variance, study_variance = tabulate_variance(np.stack(sums, axis=1), study_names, list(views))
    return FactorModel(
        scores=scores,
        score_sd=pd.DataFrame(score_precision**-0.5, scores.index, scores.columns),
        loadings=loadings,
        loading_sd=pd.DataFrame(np.vstack(loading_precision) ** -0.5, loadings.index, scores.columns),
        variance=variance,
        total_variance=total_variance,
        study_variance=study_variance,
        elbo=contents.elbo,
        converged=True,
        samples=samples,
        views=views,
        view_kinds=contents.view_kinds,
        centres=centres,
        scales=pd.DataFrame(1.0, centres.index, study_names),
        noise_precision=pd.DataFrame(np.vstack(noise), centres.index, study_names),
        score_precision=pd.DataFrame(prior, study_names, scores.columns),
        dropped=concat_exclusions(excluded, unused),
        settings=settings | {"imported_from": Path(path).name},
    )


def _decode_names(dataset: Any) -> list[str]:
    return [name.decode() if isinstance(name, bytes) else str(name) for name in np.atleast_1d(dataset)]


def _list_datasets(file: h5py.File, key: str) -> list[str]:
    """Name a group's datasets. mofapy2 writes a column called `mg/dl` as a dataset within a group."""
    names: list[str] = []
    if key in file:
        file[key].visit(names.append)
    return [name for name in names if isinstance(file[key][name], h5py.Dataset)]


def _read_contents(file: h5py.File, unescape: Callable[[str], str]) -> _MofaContents:
    def read_labels(key: str, name: str | None = None) -> pd.Index:
        return pd.Index(list(map(unescape, _decode_names(file[key]))), dtype="str", name=name)

    def read_numbers(key: str) -> np.ndarray:
        values = np.asarray(file[key], dtype=float)
        return np.where(values == _R_MISSING, np.nan, values)

    def read_column(key: str) -> Any:
        return read_labels(key).where(read_labels(key) != "") if file[key].dtype.kind in "SO" else read_numbers(key)

    views = _decode_names(file["views/views"]) if "views" in file else list(file["features"])
    groups = _decode_names(file["groups/groups"]) if "groups" in file else list(file["samples"])
    study_names = pd.Index(list(map(unescape, groups)) if len(groups) > 1 else [ONE_STUDY], name="study")
    tables = [
        pd.DataFrame(
            {
                unescape(name): read_column(f"samples_metadata/{g}/{name}")
                for name in _list_datasets(file, f"samples_metadata/{g}")
            },
            read_labels(f"samples/{g}", "sample"),
        )
        for g in groups
    ]
    samples = pd.concat(tables)
    if any(_GROUP in table and table[_GROUP].nunique() > 1 for table in tables):  # The user's own, not MOFA's.
        samples = samples.rename(columns={_GROUP: f"{_GROUP}_original"})
    samples = samples.drop(columns=["sample", _GROUP], errors="ignore")
    studies = pd.Series(study_names.repeat([len(table) for table in tables]), samples.index)
    z = np.hstack([read_numbers(f"expectations/Z/{g}") for g in groups]).T
    factors = name_factors(z.shape[1])
    features = {unescape(view): read_labels(f"features/{view}", "feature") for view in views}
    features = features if _KINDS in file.attrs else _remove_view_names(features)
    values, centres, loadings = {}, {}, {}
    for view, (name, index) in zip(views, features.items(), strict=True):
        keys = [f"intercepts/{view}/{g}" for g in groups]
        means = [read_numbers(key) if key in file else np.zeros(len(index)) for key in keys]
        data = [read_numbers(f"data/{view}/{g}") for g in groups]
        # Without center_groups, mofapy2 saves the means although it did not take them off.
        if np.allclose([pd.DataFrame(part).mean() for part in data], means, rtol=1e-4, equal_nan=True):
            means = [np.zeros(len(index))] * len(groups)
        values[name] = pd.DataFrame(np.vstack(list(map(np.add, data, means, strict=True))), samples.index, index)
        centres[name] = pd.DataFrame(np.column_stack(means), index, study_names)
        loadings[name] = pd.DataFrame(read_numbers(f"expectations/W/{view}").T, index, factors)
    elbo = read_numbers("training_stats/elbo") if "training_stats/elbo" in file else np.empty(0)
    kinds = _decode_names(file.attrs.get(_KINDS, [EXPRESSION] * len(views)))
    return _MofaContents(
        scores=pd.DataFrame(z, samples.index, factors),
        loadings=pd.concat(loadings, names=["view"]),
        centres=pd.concat(centres, names=["view"]),
        views=values,
        view_kinds=dict(zip(values, kinds, strict=True)),
        samples=samples.assign(**{_GROUP: studies}) if len(groups) > 1 else samples,
        studies=studies,
        elbo=elbo[np.isfinite(elbo)],
    )


def _remove_view_names(features: dict[str, pd.Index]) -> dict[str, pd.Index]:
    """Undo what makes a gene distinct in each view: MOFAcellulaR's prefix on all, or MOFA2's suffix on shared ones."""
    if all(names.str.startswith(f"{view}_").all() for view, names in features.items()):
        return {view: names.str.removeprefix(f"{view}_") for view, names in features.items()}
    bare = {view: names.str.removesuffix(f"_{view}") for view, names in features.items()}
    n_views = Counter(name for names in bare.values() for name in names.unique())
    return {view: names.where(names.map(n_views) > 1, features[view]) for view, names in bare.items()}

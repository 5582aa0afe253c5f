"""A factor model on the reference's cell types and genes."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from cellchoir.deconvolution.method import Problem
from cellchoir.deconvolution.methods.choir.extra_loadings import ExtraLoadings, estimate_extra_loadings
from cellchoir.deconvolution.methods.choir.reference_state import (
    View,
    estimate_content_slopes,
    estimate_reference_states,
)
from cellchoir.deconvolution.methods.choir.response import Response
from cellchoir.deconvolution.profiles import TypeProfiles
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.factor_model.model import FactorModel
from cellchoir.identifiers.genes import match_genes
from cellchoir.identifiers.labels import match_labels

_MIN_GENES = 5


class Programs(NamedTuple):
    """The factors that can be fitted, with all that the fit needs to know of them."""

    factors: pd.Index
    response: Response | None
    content_slopes: np.ndarray  # (n_types, n_factors)
    notes: list[str]
    dropped: list[Exclusion]


def align_programs(problem: Problem, profiles: TypeProfiles) -> Programs:
    """Match the model's views and genes by label, and find the state of the reference's cells."""
    model, cell_types = problem.programs, problem.reference.cell_types
    empty = Programs(pd.Index([], dtype="str"), None, np.zeros((len(cell_types), 0)), [], [])
    if model is None:
        return empty
    if model.scores.columns.empty:
        return empty._replace(notes=["The model has no factors, so the fractions are those of the plain fit."])
    names, dropped = _match_views(model, problem)
    genes, sides = problem.reference.genes.loc[profiles.genes], ("the reference and the bulk", "the model")
    match = match_genes(genes, model.genes, maps=problem.maps, names=sides)
    pairs = match.pairs.drop_duplicates()
    indices = pd.Series(profiles.genes.get_indexer(pd.Index(pairs)), pairs.index)
    unmatched = model.genes.index.difference(pairs.index)
    dropped += [Exclusion("gene", gene, "", "is in the model but was not fitted", "unmatched") for gene in unmatched]
    for k, name in list(names.items()):
        if model.loadings.loc[name].index.isin(indices.index).sum() < _MIN_GENES:
            dropped.append(Exclusion("view", names.pop(k), "", f"has under {_MIN_GENES} fitted genes", "too_few_genes"))
    if not names:
        raise InputError(
            f"No view of the model has {_MIN_GENES} genes that the reference and the bulk have too. Give more genes, "
            "or translate them with gene_map (--gene-map)."
        )

    views = {k: _build_view(model, name, indices, profiles.cpm[k]) for k, name in names.items()}
    is_constant = np.zeros(profiles.cpm.shape, dtype=bool)
    constant = model.dropped[model.dropped["code"] == "not_variable"]
    for k, name in names.items():
        is_constant[k, indices[indices.index.isin(constant.loc[constant["view"] == name, "name"])]] = True
    extra_loadings = estimate_extra_loadings(problem.reference, model, names, profiles.genes)
    response = _build_response(views, extra_loadings, is_constant)
    slopes = np.zeros(response.states.shape)
    if (sums := model.preparation.get("profiles")) is not None:
        sizes = (sums["library_size"] / sums["n_cells"]).apply(np.log)
        by_type = [sizes.loc[name].reindex(model.scores.index) for name in names.values()]
        slopes[list(names)] = estimate_content_slopes(np.column_stack(by_type), model.scores.to_numpy())
    notes = list(match.warnings)
    if extra_loadings:
        notes.append("The reference holds samples of the model, from which the loadings of further genes were learnt.")
    if len(unmodelled := cell_types.delete(list(names | extra_loadings))):
        notes.append(
            f"The model has no view of {format_name_list(unmodelled, 10)}, so no program moves their profiles."
        )
    return Programs(model.scores.columns, response, slopes, notes, dropped)


def _match_views(model: FactorModel, problem: Problem) -> tuple[dict[int, str], list[Exclusion]]:
    """Find the view of each of the reference's types, by the type's position."""
    cell_types = problem.reference.cell_types
    matches = match_labels(cell_types, model.cell_types, maps=problem.maps)
    if not matches:
        raise InputError(
            f"The model's cell types ({format_name_list(model.cell_types, 10)}) are not the reference's "
            f"({format_name_list(cell_types, 10)}). Translate the model's labels with label_map (--label-map)."
        )
    if merged := [name for name, n in Counter(matches.values()).items() if n > 1]:
        raise InputError(f"Several views map to {format_name_list(merged)}. Refit with the reference's labels.")
    unused = [view for view in model.view_kinds if view not in matches]
    dropped = [Exclusion("view", view, "", "is not a cell type of the reference", "unmatched") for view in unused]
    return {cell_types.tolist().index(cell_type): view for view, cell_type in matches.items()}, dropped


def _build_view(model: FactorModel, name: str, indices: pd.Series, cpm: np.ndarray) -> View:
    """Take a view back to logs, as the mean of its studies, and set it against the type's profile `cpm`."""
    features = model.loadings.loc[name].index.intersection(indices.index)
    genes = indices[features].to_numpy()
    scales, centres, precisions = (
        table.loc[name].loc[features].mean(axis="columns").to_numpy()
        for table in (model.scales, model.centres * model.scales, model.noise_precision)
    )
    w, sd = (table.loc[name].loc[features].to_numpy().T * scales for table in (model.loadings, model.loading_sd))
    prior = 0.0
    if (normalisation := model.preparation.get("normalisation")) is not None:
        # The model's million is of other genes than the reference's.
        prior, is_strong = normalisation.loc[name]["prior_cpm"].mean(), centres >= np.median(centres)
        prior *= np.median((cpm[genes] / np.maximum(np.exp(centres) - prior, 0.1 * prior))[is_strong])
    pooling = np.log(np.exp(model.scores.loc[model.views[name].index].to_numpy() @ w).mean(axis=0))
    return View(
        genes, w, np.nan_to_num(sd), precisions / scales**2, prior, np.log(cpm[genes] + prior) - centres, pooling
    )


def _build_response(
    views: dict[int, View], extra_loadings: dict[int, ExtraLoadings], is_constant: np.ndarray
) -> Response:
    """Spread the views over all types and genes. `is_constant` marks the genes that a type was seen not to vary in."""
    own_states, own_offsets = estimate_reference_states(list(views.values()))
    n_types, n_genes = is_constant.shape
    states = np.tile(own_states.mean(axis=0), (n_types, 1))
    loadings, variances = np.zeros((2, *states.shape, n_genes))
    offsets, priors, in_view = np.zeros((3, n_types, n_genes))
    for (k, view), state, offset in zip(views.items(), own_states, own_offsets, strict=True):
        loadings[k][:, view.genes], variances[k][:, view.genes] = view.loadings, view.loading_sd**2
        states[k], offsets[k, view.genes], priors[k, view.genes], in_view[k, view.genes] = state, offset, view.prior, 1
    # A gene that a view lacks, as it does other types' markers, may well move there as much as it does elsewhere.
    elsewhere = (loadings**2).sum(axis=0) / np.maximum(in_view.sum(axis=0), 1)
    variances += elsewhere * ((in_view == 0) & ~is_constant)[:, None]
    for k, extra in extra_loadings.items():
        is_new = in_view[k, extra.genes] == 0
        genes = extra.genes[is_new]
        loadings[k][:, genes], variances[k][:, genes] = extra.loadings[:, is_new], extra.variances[:, is_new]
        offsets[k, genes], priors[k, genes] = extra.offsets[is_new], 1e6 * extra.prior
    return Response(loadings, variances, offsets, priors, states)

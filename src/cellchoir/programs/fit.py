"""The public constructors of a `ProgramModel`: a fit of views, or a MOFA file."""

from dataclasses import replace
from typing import Literal

from cellchoir.design.columns import Columns
from cellchoir.design.metadata import join_metadata
from cellchoir.exclusions import concat_exclusions
from cellchoir.factor_model.fit import fit_model
from cellchoir.factor_model.mofa_file import read_mofa
from cellchoir.factor_model.options import FitOptions
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.options import document_parameters, select_options
from cellchoir.programs.result import ProgramModel
from cellchoir.views.view_set import Views, ViewSet


@document_parameters
def fit_programs(
    views: Views,
    *,
    n_factors: int | Literal["auto"] = "auto",
    weighting: Literal["counts", "none"] = "counts",
    sparse_loadings: bool = False,
    study: str | None = None,
    batch: str | None = None,
    regress_out: Columns = (),
    donor: str | None = None,
    metadata: TableSource | None = None,
    max_iter: int = 1000,
    seed: int = 0,
) -> ProgramModel:
    """Find the factors that the views share, by variational group factor analysis.

    Parameters
    ----------
    views
        What `build_views` returns, or {view name: samples x features DataFrame}. Samples are matched by name. A view
        may lack samples, and NaN is missing.
    n_factors
        How many to fit. "auto" selects the largest number that exceeds noise and is reproducible, which may be 0.
        Giving the number that "auto" found gives the same model.
    weighting
        "counts" weights each value of the views that `build_views` made by its precision, from its count, its number
        of cells and how well its profile fits. "none" is MOFA's likelihood, which plain tables always get.
    sparse_loadings
        Give the loadings a spike-and-slab prior, as MOFA2 does, which shrinks most of them to nearly 0.
    study
        A sample-level column. Each study gets its own feature means, noise, and prior variance of each factor. By
        default, the studies of `build_views`.
    batch
        A sample-level column whose effect on each feature's mean is removed before the fit.
    regress_out
        Further sample-level columns, numeric or categorical, whose joint linear effect is removed before the fit.
    max_iter
        The maximum number of iterations.

    Returns
    -------
    The model. Factors are sorted by variance explained, and signed so that their most extreme features go up.

    Raises
    ------
    InputError
        If a view is not numeric, or there are too few samples for the factors.

    Examples
    --------
    >>> from cellchoir.simulate import simulate_views
    >>> fit_programs(simulate_views(n_samples=30, n_factors=2).views).scores.shape
    (30, 2)
    """
    options, data = select_options(FitOptions, locals()), ViewSet.from_views(views)
    if metadata is not None:
        samples, unused = join_metadata(data.samples, metadata)
        data = replace(data, samples=samples, dropped=concat_exclusions(data.dropped, unused))
    return ProgramModel(**vars(fit_model(data, options)))


@document_parameters
def import_mofa(path: FilePath, *, metadata: TableSource | None = None) -> ProgramModel:
    """Read a model that MOFA2, mofapy2 or `export_mofa` wrote, to interpret it or map it to bulk and spatial data.

    Scores and loadings are the file's, in its order. It has no noise or posterior variances, so these are estimated
    from its data. A view's name is removed from its features, as in `CM_TTN`. Groups become studies.

    Parameters
    ----------
    path
        The .hdf5 file.

    Raises
    ------
    InputError
        If the file is not a MOFA model, was saved without its data, or has a view that is not Gaussian.
    """
    return ProgramModel(**vars(read_mofa(path, metadata)))

"""The one signature behind which every deconvolution method sits: `estimate_fractions(problem, **options)`."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from anndata import AnnData

from cellchoir.aggregation.reference import Reference, build_reference, get_unique_genes
from cellchoir.deconvolution.cohort_effects import CohortEffects
from cellchoir.deconvolution.diagnostics import compare_type_pairs, group_collinear_types
from cellchoir.deconvolution.profiles import TypeProfiles, build_type_profiles
from cellchoir.deconvolution.signature_table import PADDING_GENE
from cellchoir.errors import InputError, format_name_list
from cellchoir.exclusions import Exclusion
from cellchoir.identifiers.labels import match_labels
from cellchoir.identifiers.maps import NO_MAPS, NameMaps
from cellchoir.io.single_cell.atlas import AtlasOptions, Cells
from cellchoir.io.tables.alignment import AlignedBulk, align_bulk
from cellchoir.io.tables.bulk import BulkSource
from cellchoir.io.tables.mappings import MappingSource, read_name_maps
from cellchoir.io.tables.samples import TableSource
from cellchoir.io.tables.sheet import FilePath
from cellchoir.progress import track_step
from cellchoir.results.run_record import DirectoryPath
from cellchoir.weights.result import CellWeights

if TYPE_CHECKING:
    from cellchoir.programs.result import ProgramModel

type ContentSource = TableSource | pd.Series | Mapping[str, float]

INTERVAL_LEVEL = 0.9


@dataclass(frozen=True, kw_only=True, eq=False)
class Problem:
    """What a method receives, checked and aligned. It changes none of it.

    Attributes
    ----------
    cells, cell_type, donor
        The atlas, still open, and its columns, for a method that needs more than `reference` holds. Such a method
        must skip the donors that `reference` lacks: `benchmark` holds them out.
    weights
        The calibration as it was saved, under its own labels.
    weight_labels
        From each of the reference's cell types to its label in `weights`. Every type has one if there are weights.
    programs
        The factor model as it was saved, for a method that `fits_programs`.
    content
        The user's RNA content, which `resolve_content` reads.
    """

    reference: Reference
    bulk: AlignedBulk
    cells: Cells
    cell_type: str
    donor: str | None = None
    weights: CellWeights | None = None
    weight_labels: dict[str, str] = field(default_factory=dict)
    programs: ProgramModel | None = None
    content: ContentSource | None = None
    maps: NameMaps = NO_MAPS
    seed: int = 0
    dropped: list[Exclusion] = field(default_factory=list)

    @property
    def is_signature(self) -> bool:
        """Whether the reference was made from a signature table."""
        return PADDING_GENE in self.reference.genes.index

    @cached_property
    def profiles(self) -> TypeProfiles:
        """The reference on the usable genes that it shares with the bulk."""
        return build_type_profiles(self.reference, self.bulk.values.columns)

    @cached_property
    def type_pairs(self) -> pd.DataFrame:
        """The number of genes that separate each pair of types."""
        return compare_type_pairs(self.profiles, self.reference.cell_types)

    @cached_property
    def collinear_groups(self) -> pd.DataFrame:
        """The indicator matrix of the groups of collinear types x the cell types."""
        return group_collinear_types(self.profiles, self.type_pairs, self.reference.cell_types)


@dataclass(frozen=True, kw_only=True, eq=False)
class ProblemOptions:
    """The public keywords from which a `Problem` is built."""

    cell_type: str
    donor: str | None = None
    weights: CellWeights | DirectoryPath | None = None
    programs: ProgramModel | DirectoryPath | None = None
    content: ContentSource | None = None
    gene_lengths: TableSource | pd.Series | None = None
    transcripts: MappingSource | None = None
    gene_map: MappingSource | None = None
    label_map: MappingSource | None = None
    seed: int = 0

    @cached_property
    def maps(self) -> NameMaps:
        """The parsed `gene_map` and `label_map`."""
        return read_name_maps(gene_map=self.gene_map, label_map=self.label_map)

    def read_bulk(self, cells: Cells, bulk: BulkSource | Sequence[FilePath]) -> AlignedBulk:
        """Read `bulk` and align it with the atlas's genes."""
        cells.get_labels(self.cell_type, option="cell_type")  # Validate the column before the slow steps.
        genes = get_unique_genes(cells)
        with track_step("Reading the bulk"):
            return align_bulk(bulk, genes, maps=self.maps, gene_lengths=self.gene_lengths, transcripts=self.transcripts)

    def build_problem(self, cells: Cells, bulk: AlignedBulk) -> Problem:
        """Open the weights and the programs, and sum the atlas."""
        weights, model, sample = None if self.weights is None else CellWeights.open(self.weights), None, None
        if self.programs is not None:
            from cellchoir.programs.result import ProgramModel

            model = ProgramModel.open(self.programs)
            sample = _find_sample_column(cells, model, self.donor)
        reference = build_reference(cells, cell_type=self.cell_type, donor=self.donor, sample=sample)
        if bulk.reference_genes is not None:
            reference = replace(reference, genes=bulk.reference_genes)
        weight_labels, unused = _match_weights(weights, reference.cell_types, self.maps)
        dropped = [*reference.dropped, *unused, *(record for record in bulk.dropped if record.name != PADDING_GENE)]
        return Problem(
            reference=reference,
            bulk=bulk,
            cells=cells,
            cell_type=self.cell_type,
            donor=self.donor,
            weights=weights,
            weight_labels=weight_labels,
            programs=model,
            content=self.content,
            maps=self.maps,
            seed=self.seed,
            dropped=dropped,
        )

    def to_settings(self, problem: Problem, atlas: AtlasOptions) -> dict[str, Any]:
        """Record the options and what was detected in the inputs."""
        inputs = {"weights": self.weights, "programs": self.programs, "transcripts": self.transcripts}
        inputs_given = inputs | {"labels": atlas.labels, "gene_lengths": problem.bulk.lengths}
        return (
            {"cell_type": self.cell_type, "donor": self.donor, "layer": atlas.layer, "seed": self.seed}
            | {"counts_source": problem.cells.counts_source}
            | {"reference_counts": "reads" if problem.reference.has_read_counts else "UMIs"}
            | {name: source is not None for name, source in inputs_given.items()}
            | self.maps.to_settings()
        )


def _find_sample_column(cells: Cells, model: ProgramModel, donor: str | None) -> str | None:
    """Find the column of the atlas that names samples of the factor model."""
    columns = (name for name in (model.settings.get("sample"), "sample", donor) if name and name in cells.obs)
    return next((name for name in columns if cells.obs[name].astype("str").isin(model.scores.index).any()), None)


def _match_weights(
    weights: CellWeights | None, cell_types: pd.Index, maps: NameMaps
) -> tuple[dict[str, str], list[Exclusion]]:
    """Find each reference type's label in the weights, and record the unmatched weights."""
    if weights is None:
        return {}, []
    matches = match_labels(cell_types, weights.weights.index, maps=maps)
    unused = [label for label in weights.weights.index if label not in matches]
    if missing := [name for name in cell_types if name not in matches.values()]:
        raise InputError(
            f"The weights lack the reference's {format_name_list(missing)}; they have "
            f"{format_name_list(unused or matches, 10)}. Translate their labels with label_map (--label-map)."
        )
    if merged := [name for name, n in Counter(matches.values()).items() if n > 1]:
        raise InputError(f"Several weights map to {format_name_list(merged)}. Learn them with the reference's labels.")
    dropped = [Exclusion("cell type", name, "", "has a weight but no reference cells", "unmatched") for name in unused]
    return {cell_type: label for label, cell_type in matches.items()}, dropped


@dataclass(frozen=True, kw_only=True, eq=False)
class Estimate:
    """What a method returns, labelled by the bulk's samples and the reference's cell types.

    Attributes
    ----------
    cell_fractions, rna_fractions
        Samples x types; rows sum to 1. There are no cell fractions if nothing informs RNA content.
    content, content_source
        The relative RNA per cell of each type that links the two, and a phrase that ends "RNA content was ...".
    lower, upper
        Samples x types: the interval of `INTERVAL_LEVEL` on `fractions`, if the method has one. Further columns
        are for the sums of `Problem.collinear_groups`.
    scores, score_sd
        Samples x factors, if the problem has programs.
    diagnostics
        A row per sample of the method's own columns, such as `r_hat`. Those of every method are added later.
    expression
        What `expression.h5ad` holds.
    notes
        Sentences for the summary and the report.
    settings
        The method's options and what it chose from the data, as JSON values.
    """

    cell_fractions: pd.DataFrame | None
    rna_fractions: pd.DataFrame
    content: pd.Series
    content_source: str
    lower: pd.DataFrame | None = None
    upper: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    score_sd: pd.DataFrame | None = None
    diagnostics: pd.DataFrame | None = None
    expression: AnnData | None = None
    cohort_effects: CohortEffects | None = None
    notes: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    dropped: list[Exclusion] = field(default_factory=list)

    @property
    def fractions(self) -> pd.DataFrame:
        """The cell fractions, or the RNA fractions if there are none."""
        return self.rna_fractions if self.cell_fractions is None else self.cell_fractions


class Method(NamedTuple):
    """A method's module, the keyword options that its estimator takes, and a sentence for the report."""

    module: str
    description: str
    options: tuple[str, ...] = ()
    needs_weights: bool = False
    needs_donors: bool = False
    needs_cells: bool = False
    takes_signature: bool = False  # A signature table can replace the cells that it needs.
    needs_cohort: bool = False  # It cannot run on a few bulk samples.
    fits_programs: bool = False

    def import_estimator(self) -> Callable[..., Estimate]:
        """Import the method. It is passed only those of its options that the user set."""
        estimate: Callable[..., Estimate] = import_module(self.module).estimate_fractions
        return estimate

    def describe_unmet_requirement(self, cells: Cells, n_donors: int | None) -> str | None:
        """Describe what the method requires and the atlas lacks. `n_donors` is None without a donor column."""
        if PADDING_GENE in cells.var.index and (self.needs_donors or self.needs_cells):
            return None if self.takes_signature else "needs an atlas with donors, not a signature table. Give one"
        if self.needs_donors and n_donors is None:
            return (
                f"needs several donors. Set donor (--donor) to their column ({format_name_list(cells.obs.columns, 10)})"
            )
        if self.needs_donors and n_donors is not None and n_donors < 2:
            return f"needs at least 2 donors in the reference, which has {n_donors}. Add donors"
        if self.needs_cells and cells.count_cells_per_row().max() > 1:
            return f"needs single cells, and {cells.name} holds summed profiles. Give the cells"
        return None


METHODS = {
    "choir": Method(
        "cellchoir.deconvolution.methods.choir",
        "The logarithm of each marker gene's bulk expression was fitted as a mixture of the reference's profiles, "
        "with Student-t errors for the difference between platforms.",
        options=("per_sample", "cohort_effects", "known_fractions", "sample", "expected_fractions"),
        fits_programs=True,
    ),
    "vscrnaseq": Method(
        "cellchoir.deconvolution.methods.vscrnaseq",
        "The Bayesian model of Tejima et al. (2024) was sampled by NUTS on the signature genes of the weights.",
        options=("prior", "draws"),
        needs_weights=True,
    ),
    "music": Method(
        "cellchoir.deconvolution.methods.music",
        "MuSiC (Wang et al. 2019): non-negative least squares, with more weight on genes that donors agree on.",
        needs_donors=True,
    ),
    "scdc": Method(
        "cellchoir.deconvolution.methods.scdc",
        "SCDC (Dong et al. 2021) with one reference: weighted non-negative least squares on profiles that damp the "
        "genes that vary most among cells.",
        needs_donors=True,
        needs_cells=True,
    ),
    "bisque": Method(
        "cellchoir.deconvolution.methods.bisque",
        "Bisque (Jew et al. 2020) without paired samples: each bulk gene was given the mean and spread that it has in "
        "the reference's donors, and fractions were fitted by least squares.",
        needs_donors=True,
        needs_cohort=True,
    ),
    "dwls": Method(
        "cellchoir.deconvolution.methods.dwls",
        "DWLS (Tsoucas et al. 2019): least squares on marker genes, with capped weights that favour low expression.",
        needs_cells=True,
        takes_signature=True,
    ),
}


def find_method(name: str, options: Iterable[str], *, has_weights: bool, has_programs: bool = False) -> Method:
    """Look a method up, and refuse options that are not its own and the lack of weights that it needs."""
    if name not in METHODS:
        raise InputError(f"There is no method {name!r}. Set method to one of {format_name_list(METHODS, 10)}.")
    method = METHODS[name]
    for option in options:
        if option not in method.options:
            others = [other for other, entry in METHODS.items() if option in entry.options]
            raise InputError(
                f"{option} is an option of method {format_name_list(others)}, not of {name!r}. Leave it out."
            )
    if method.needs_weights and not has_weights:
        raise InputError(f"Method {name!r} needs weights. Run `cellchoir weights` and give its directory as weights.")
    if has_programs and not method.fits_programs:
        raise InputError(f"Method {name!r} cannot fit programs. Use method 'choir', or leave programs out.")
    return method


INTERVAL_Z_SCORE = NormalDist().inv_cdf((1 + INTERVAL_LEVEL) / 2)

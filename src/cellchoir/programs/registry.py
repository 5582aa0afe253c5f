"""The analyses of a fitted model."""

from cellchoir.factor_model.model import FactorModel
from cellchoir.programs.analysis import Analysis
from cellchoir.programs.association import AssociationAnalysis, CompositionAnalysis
from cellchoir.programs.baselines import BaselineAnalysis
from cellchoir.programs.by_study import StudyAnalysis
from cellchoir.programs.communication import CommunicationAnalysis
from cellchoir.programs.coordination import MulticellularAnalysis
from cellchoir.programs.diagnostics import DiagnosticAnalysis
from cellchoir.programs.differential import DifferentialAnalysis
from cellchoir.programs.enrichment import EnrichmentAnalysis
from cellchoir.programs.gene_tests import GeneTestAnalysis
from cellchoir.programs.signatures import SignatureAnalysis
from cellchoir.programs.stability import StabilityAnalysis
from cellchoir.programs.states import CellStateAnalysis
from cellchoir.programs.tucker import TuckerAnalysis

# In the order in which they run, and appear in the summary and the report. Each may read the tables of earlier ones.
ANALYSES: tuple[type[Analysis], ...] = (
    AssociationAnalysis,
    GeneTestAnalysis,
    SignatureAnalysis,
    EnrichmentAnalysis,
    CommunicationAnalysis,
    DiagnosticAnalysis,
    MulticellularAnalysis,
    StabilityAnalysis,
    BaselineAnalysis,
    CompositionAnalysis,
    StudyAnalysis,
    DifferentialAnalysis,
    CellStateAnalysis,
    TuckerAnalysis,
)


def list_completed_analyses(model: FactorModel) -> list[type[Analysis]]:
    """Return the analyses whose tables `model` holds."""
    return [analysis for analysis in ANALYSES if analysis.has_run(model)]


def collect_factor_warnings(model: FactorModel) -> dict[str, list[str]]:
    """Return the warnings of all analyses by factor, for the factors that have any."""
    flags = [analysis.flag_factors(model) for analysis in list_completed_analyses(model)]
    warnings = {factor: [text for by_factor in flags for text in by_factor.get(factor, [])] for factor in model.scores}
    return {factor: texts for factor, texts in warnings.items() if texts}

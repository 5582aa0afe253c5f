"""Accuracy of `choir` on 16 public sets, beside the peers' stored scores, with settings chosen on other studies."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd
from scipy.optimize import nnls

import cellchoir as cc
from benchmarks import tissues
from benchmarks.measure import PUBLIC_DATA, format_verdict
from cellchoir.deconvolution import diagnostics
from cellchoir.deconvolution.deconvolve import build_interval_table
from cellchoir.deconvolution.known_composition import CalibrationOptions
from cellchoir.deconvolution.method import ProblemOptions
from cellchoir.deconvolution.methods import choir
from cellchoir.deconvolution.methods.choir.cohort import Settings
from cellchoir.deconvolution.methods.choir.intervals import ErrorModel
from cellchoir.io.single_cell.atlas import open_atlas
from cellchoir.io.tables.bulk import read_bulk

# Sets that share a reference, a bulk or cell lines are one study. The second entry is the tissue.
SETS = {
    "blood_newman": ("Newman", "blood"),
    "pbmc_finotello_6types": ("Newman", "blood"),
    "immune_mix_nadel_array": ("Newman", "blood"),
    "pbmc_sdy67": ("Hao", "blood"),
    "cellbench_90cell": ("CellBench", "cell lines"),
    "cellbench_9cell_absent": ("CellBench", "cell lines"),
    "cell_lines_holik_pure": ("CellBench", "cell lines"),
    "brain_dlpfc_darmanis": ("DLPFC", "brain"),
    "brain_dlpfc_nuclei": ("DLPFC", "brain"),
    "mouse_immune_petitprez": ("Tabula Muris", "blood"),
    "rat_liver_immune": ("Tabula Muris", "liver"),
    "rat_tissue_mix_array": ("Tabula Muris", "liver"),
    "mouse_organs_mca": ("MCA", "organs"),
    "ovarian_hippen": ("Hippen", "ovary"),
    "pancreas_baron_sim": ("Baron", "pancreas"),
    "retina_guo": ("Guo", "retina"),
}
STUDIES = pd.Series({name: study for name, (study, _) in SETS.items()})
RELEASE = "cellchoir 0.1"
SETTINGS_GRID = {
    "n_markers": (45, 90, 180),
    "n_cohort_markers": (30, 90),
    "shrinkage": (0.0, 1.5, 3.0, 6.0),
}
ERRORS_GRID = {"type_bias": (0.0, 0.09, 0.25), "discrepancy": (0.02, 0.045, 0.09, 0.135)}
FOREIGN_SETS = (
    "pbmc_finotello_6types",
    "cell_lines_holik_pure",
    "rat_liver_immune",
    "pancreas_baron_sim",
    "retina_guo",
)
KNOWN_SAMPLE_COUNT, DRAW_COUNT = 3, 8


class PublicSet:
    """A directory of the public data, with its reference open."""

    def __init__(self, name, stack):
        self.name, self.directory = name, PUBLIC_DATA / "deconv" / name
        self.cells = stack.enter_context(open_atlas(self.directory / "reference.h5ad"))
        self.bulk = read_bulk(self.directory / "bulk.tsv.gz").values
        self.truth = pd.read_csv(self.directory / "truth.tsv", sep="\t", index_col=0)
        self.labels = dict(
            pd.read_csv(self.directory / "mapping.tsv", sep="\t")[["reference_type", "truth_type"]].values
        )
        self.options = ProblemOptions(cell_type="cell_type", label_map=self.labels)

    @cached_property
    def problem(self):
        """The set's own bulk on its reference."""
        return self.options.build_problem(self.cells, self.options.read_bulk(self.cells, self.bulk))

    def replace_bulk(self, bulk):
        """Return the problem of another bulk."""
        return replace(self.problem, bulk=self.options.read_bulk(self.cells, bulk))

    def score(self, fractions, intervals=None):
        """Score an estimate against the truth."""
        return cc.score_fractions(fractions, self.truth, label_map=self.labels, intervals=intervals)

    def measure(self, fractions):
        """Return the RMSE and the mean correlation of the types that vary."""
        score = self.score(fractions)
        return {"rmse": score.rmse, "correlation": score.by_type["correlation"].mean()}


def run():
    report_planted_content()
    if not PUBLIC_DATA.is_dir():
        print("The public data sets are not beside the checkout.")
        return
    stored = pd.read_csv(PUBLIC_DATA / "deconv" / "peer_scores.tsv", sep="\t").pivot_table("rmse", "dataset", "method")
    with ExitStack() as stack:
        sets = [PublicSet(name, stack) for name in SETS]
        settings = report_accuracy(sets, stored.loc[list(SETS)])
        report_intervals(sets, settings)
        report_calibration(sets, settings)
        report_flags(sets)
        report_shallow_samples(sets)
    report_other_tissues()


def compute_ratio(errors, other):
    """Return the geometric mean over sets of (RMSE + 0.01) / (other RMSE + 0.01)."""
    return float(np.exp(np.log((errors + 0.01) / (other + 0.01)).mean()))


def list_grid(kind, grid):
    return [kind(**dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())]


def choose_on_other_studies(choose):
    """Call `choose` with the sets of all studies but one, and return its choice for each set of that one."""
    choices = {study: choose(STUDIES.index[study != STUDIES]) for study in STUDIES.unique()}
    return {name: choices[study] for name, study in STUDIES.items()}


def report_accuracy(sets, stored):
    grid, rows = list_grid(Settings, SETTINGS_GRID), {}
    for data, fitted in itertools.product(sets, dict.fromkeys(each._replace(shrinkage=1.0) for each in grid)):
        # The shrinkage only rescales each type, so one fit serves all of its values.
        estimate = choir.estimate_fractions(data.problem, settings=fitted)
        errors = np.expm1(estimate.cohort_effects.cell_types["log_bias"])
        for shrinkage in SETTINGS_GRID["shrinkage"]:
            amounts = estimate.fractions * (1 + shrinkage * errors) / (1 + errors)
            index = grid.index(fitted._replace(shrinkage=shrinkage))
            rows[index, data.name] = data.measure(amounts.div(amounts.sum(axis="columns"), axis="index"))
    scores = pd.DataFrame(rows).T
    losses = np.log(scores["rmse"].unstack() + 0.01)
    chosen = choose_on_other_studies(lambda names: losses[names].mean(axis="columns").idxmin())
    table = pd.DataFrame({name: scores.loc[(index, name), :] for name, index in chosen.items()}).T
    alone = {
        d.name: d.measure(choir.estimate_fractions(d.problem, per_sample=True, settings=grid[chosen[d.name]]).fractions)
        for d in sets
    }
    alone = pd.DataFrame(alone).T
    shown = table.assign(per_sample=alone["rmse"]).join(stored)
    print(f"\nSettings chosen among {len(grid)} on the other studies\n{shown.round(3).to_string()}")
    print({STUDIES[name]: tuple(grid[index]) for name, index in chosen.items()})
    for method, errors in stored.items():
        print(f"  over {method} ({errors.count()} sets): {compute_ratio(table['rmse'], errors):.3f}")
    best_peer = stored.drop(columns=["trivial", RELEASE]).min(axis="columns")
    print(f"  over the best peer of each set ({best_peer.count()} sets): {compute_ratio(table['rmse'], best_peer):.3f}")
    ratio, worst = compute_ratio(table["rmse"], stored[RELEASE]), (table["rmse"] / stored[RELEASE]).max()
    print(f"RMSE over the release's: {ratio:.3f} (target 0.85: {format_verdict(ratio <= 0.85)})")
    print(f"Worst set: {worst:.2f} (target 1.25: {format_verdict(worst <= 1.25)})")
    correlation = table["correlation"].mean()
    print(f"Mean correlation: {correlation:.3f} (target 0.70: {format_verdict(correlation >= 0.7)})")
    defaults = scores.loc[grid.index(Settings())]
    for title, other in (("per sample", alone), ("the defaults, chosen with all sets in view", defaults)):
        print(f"  {title}: {compute_ratio(other['rmse'], stored[RELEASE]):.3f}, r = {other['correlation'].mean():.3f}")
    return {name: grid[index] for name, index in chosen.items()}


def measure_intervals(data, estimate):
    intervals = build_interval_table(estimate)
    coverage = data.score(estimate.fractions, intervals).coverage
    return {"coverage": coverage, "width": (intervals["upper"] - intervals["lower"]).mean()}


def report_intervals(sets, settings):
    """Choose the narrowest intervals that cover 90% on average in the other studies."""
    grid, rows = list_grid(ErrorModel, ERRORS_GRID), {}
    for data in sets:
        effects = choir.estimate_fractions(data.problem, settings=settings[data.name]).cohort_effects
        for index, errors in enumerate(grid):
            rows[index, data.name] = measure_intervals(
                data, choir.estimate_fractions(data.problem, cohort_effects=effects, errors=errors)
            )
    scores = pd.DataFrame(rows).T

    def choose(names):
        means = scores[scores.index.isin(names, level=1)].groupby(level=0).mean()
        return means.loc[means["coverage"] >= min(0.9, means["coverage"].max()), "width"].idxmin()

    chosen = choose_on_other_studies(choose)
    table = pd.DataFrame({name: scores.loc[(index, name), :] for name, index in chosen.items()}).T
    shown = table.round(2).assign(errors=[tuple(grid[index]) for index in chosen.values()])
    print(f"\n90% intervals, chosen among {len(grid)} on the other studies\n{shown.to_string()}")
    for title, own in (("Left out", table), ("Defaults", scores.loc[grid.index(ErrorModel())])):
        (coverage, width), lowest = own.mean(), own["coverage"].min()
        verdict = format_verdict(0.85 <= coverage <= 0.95 and lowest >= 0.7 and width < 0.3)
        print(
            f"{title}: mean coverage {coverage:.1%}, lowest {lowest:.1%}, mean width {width:.3f} ({verdict})",
            flush=True,
        )


def report_calibration(sets, settings):
    rng, rows = np.random.default_rng(0), {}
    for data in sets:
        effects = choir.estimate_fractions(data.problem, settings=settings[data.name]).cohort_effects
        estimate = partial(choir.estimate_fractions, data.problem, cohort_effects=effects)
        plain, samples, draws = estimate().fractions, data.truth.index, []
        for _ in range(DRAW_COUNT):
            known = rng.choice(samples, KNOWN_SAMPLE_COUNT, replace=False)
            calibrated = estimate(
                **CalibrationOptions(known_fractions=data.truth.loc[known]).read_compositions(data.problem, samples)
            )
            score = data.score(calibrated.fractions.drop(known), build_interval_table(calibrated))
            draws.append({"plain": data.score(plain.drop(known)).rmse, "known": score.rmse, "coverage": score.coverage})
        expected = estimate(
            **CalibrationOptions(expected_fractions=data.truth.mean()).read_compositions(data.problem, samples)
        )
        whole = {"all plain": data.score(plain).rmse, "expected": data.score(expected.fractions).rmse}
        rows[data.name] = dict(pd.DataFrame(draws).mean()) | whole
    table = pd.DataFrame(rows).T
    print(f"\n{KNOWN_SAMPLE_COUNT} known samples ({DRAW_COUNT} draws), and the true mean\n{table.round(3).to_string()}")
    ratio = compute_ratio(table["known"], table["plain"])
    print(f"Known samples: {ratio:.3f} of the uncalibrated RMSE (target 0.7: {format_verdict(ratio <= 0.7)})")
    print(f"  coverage {table['coverage'].mean():.1%}")
    print(f"Expected fractions: {compute_ratio(table['expected'], table['all plain']):.3f}", flush=True)


def report_shallow_samples(sets):
    rng, rows = np.random.default_rng(0), {}
    for data in sets:
        if (full := choir.estimate_fractions(data.problem)).diagnostics["microarray"].any():
            continue
        rates, rows[data.name] = data.bulk.div(data.bulk.sum(axis="columns"), axis="index"), {}
        rows[data.name]["all"] = data.score(full.fractions).rmse
        for read_count in (100_000, 10_000):
            counts = pd.DataFrame(rng.poisson(read_count * rates), *rates.axes)
            rows[data.name][read_count] = data.score(choir.estimate_fractions(data.replace_bulk(counts)).fractions).rmse
    table = pd.DataFrame(rows).T
    ratios = {depth: round(compute_ratio(table[depth], table["all"]), 3) for depth in table.columns[1:]}
    print(f"\nRMSE over that at full depth, by reads per sample: {ratios}", flush=True)


def assess_problem(problem):
    fractions = choir.estimate_fractions(problem).rna_fractions
    return diagnostics.compute_sample_diagnostics(problem.bulk, fractions, problem.profiles)


def list_flag_cases(sets):
    """Yield a kind, a reference and a bulk: its own, another tissue's, and its own with 80% of another tissue's RNA."""

    def normalize(bulk):
        bulk = bulk.rename(columns=str.upper).T.groupby(level=0).sum().T
        return bulk.div(bulk.sum(axis="columns"), axis="index") * 1e6

    foreign = {data.name: normalize(data.bulk.head(3)) for data in sets if data.name in FOREIGN_SETS}
    for data in sets:
        yield "proper", data, data.bulk
        for name, other in foreign.items():
            genes = data.bulk.columns.str.upper().intersection(other.columns)
            # The liver, ovary and organ references hold blood cells. Two sets have only Ensembl identifiers.
            is_related = SETS[name][1] == "blood" and SETS[data.name][1] in ("liver", "ovary", "organs")
            if SETS[name][1] == SETS[data.name][1] or is_related or len(genes) < 1000:
                continue
            yield "another tissue", data, other
            if "array" not in data.name:  # Intensities do not mix linearly with counts.
                own = normalize(normalize(data.bulk.head(3))[genes])
                yield "80% foreign", data, 0.2 * own + 0.8 * normalize(other[genes]).iloc[0]


def report_flags(sets):
    tables = [
        assess_problem(data.replace_bulk(bulk)).assign(kind=kind, name=data.name)
        for kind, data, bulk in list_flag_cases(sets)
    ]
    table = pd.concat(tables, ignore_index=True)

    def compute_rates(threshold):
        is_flagged = (table["misfit"] > threshold) | (table["unexplained"] > diagnostics.MAX_UNEXPLAINED)
        return is_flagged.groupby([table["name"], table["kind"]]).mean().unstack()

    def compute_error(threshold, names):
        rates = compute_rates(threshold).reindex(names).mean()
        return rates["proper"] + 1 - rates.drop("proper").mean()

    chosen = choose_on_other_studies(
        lambda names: min(np.arange(0.7, 1.05, 0.025), key=partial(compute_error, names=names))
    )
    rates = pd.DataFrame({name: compute_rates(threshold).loc[name] for name, threshold in chosen.items()}).T
    print(f"\nShare flagged, threshold from the other studies\n{rates.assign(threshold=chosen).round(2)}")
    for title, own in (("Left out", rates.mean()), ("Default", compute_rates(diagnostics.MAX_MISFIT).mean())):
        verdict = format_verdict(own["proper"] <= 0.1 and own.drop("proper").min() >= 0.9)
        print(f"{title}: {own.round(3).to_dict()} ({verdict})", flush=True)


def report_other_tissues():
    """Compare the methods on mixtures of held-out real cells, which played no part in the choice of settings."""
    rows = {}
    for family, name, reference, bulk, truth in tissues.generate_cases(seed=2):
        methods = {"choir": True, "music": reference.obs["donor"].nunique() > 1, "dwls": "n_cells" not in reference.obs}
        deconvolve = partial(cc.deconvolve, reference, bulk, cell_type="cell_type", donor="donor")
        scores = {key: cc.score_fractions(deconvolve(method=key), truth) for key, runs in methods.items() if runs}
        row = rows[family, name] = {"coverage": scores["choir"].coverage} | {key: s.rmse for key, s in scores.items()}
        row["NNLS"] = np.sqrt(((solve_least_squares(reference, bulk) - truth) ** 2).mean(axis=None))
    table = pd.DataFrame(rows).T
    print(f"\nOther tissues\n{table.round(3).to_string()}\n{table.groupby(level=0).mean().round(3)}")
    ratios = np.log(table[["music", "dwls", "NNLS"]].rdiv(table["choir"], axis="index"))
    print(f"Geometric mean of choir's RMSE over each peer's\n{np.exp(ratios.groupby(level=0).mean()).round(2)}")


def solve_least_squares(reference, bulk):
    profiles = reference.to_df().groupby(reference.obs["cell_type"].astype("str")).sum()
    genes = profiles.columns.intersection(bulk.columns)
    shares = profiles.div(profiles.sum(axis="columns"), axis="index")[genes]
    amounts = pd.DataFrame([nnls(shares.T, y)[0] for y in bulk[genes].to_numpy()], bulk.index, shares.index)
    return amounts.div(amounts.sum(axis="columns"), axis="index")


def report_planted_content():
    """Hide a sixfold difference in content, calibrate on one mixture, and score others."""
    for known in ([0.2, 0.3, 0.25, 0.25], [0.7, 0.1, 0.1, 0.1]):
        errors = []
        for seed in range(5):
            simulate = partial(cc.simulate.simulate_mixtures, equal_depth=True, platform_spread=0.5, seed=seed)
            one, others = simulate(fractions=[known]), simulate(n_samples=30)
            weights = cc.cell_weights(one.reference, one.bulk, one.cell_fractions, cell_type="cell_type")
            result = cc.deconvolve(one.reference, others.bulk, cell_type="cell_type", weights=weights)
            errors.append(cc.score_fractions(result, others.cell_fractions).rmse)
        print(
            f"Planted sixfold content, calibrated at {known}: RMSE {min(errors):.4f} to {max(errors):.4f} in 5 seeds "
            f"(target 0.04: {format_verdict(max(errors) < 0.04)})"
        )

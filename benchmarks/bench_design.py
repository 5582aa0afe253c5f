"""Study designs: false positive rates, power, composition tests, and the time of the analyses that always run."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

import cellchoir as cc
from benchmarks.measure import PUBLIC_DATA, format_verdict
from cellchoir.design.associations import run_term_test
from cellchoir.design.baselines import compute_baselines
from cellchoir.design.composition import compute_centred_log_ratios, compute_composition_tests
from cellchoir.design.contrasts import COMBINED, analyze_contrasts
from cellchoir.design.options import DesignOptions
from cellchoir.design.specification import Design
from cellchoir.programs.analysis import AnalysisContext
from cellchoir.programs.association import AssociationAnalysis, CompositionAnalysis, build_model_design
from cellchoir.programs.baselines import BaselineAnalysis
from cellchoir.programs.diagnostics import DiagnosticAnalysis
from cellchoir.stats.cox import run_cox_test
from cellchoir.stats.linear_model import run_linear_test
from cellchoir.stats.mixed_model import compute_cluster_means, run_mixed_test

LEVELS = np.array([0.05, 0.005])
DRAW_COUNT, RESPONSE_COUNT = 100, 20
# The last term of each design is the one that is measured.
DESIGNS = {
    "two groups": {"covariate": "condition"},
    "groups of 1:5": {"covariate": "rare"},
    "four groups, adjusted": {"covariate": "stage", "adjust": ["age", "condition"]},
    "lognormal covariate": {"covariate": "crp"},
    "ordinal trend": {"ordinal": "stage=a,b,c,d"},
    "interaction": {"formula": "age + condition * day"},
    "spline": {"formula": "condition + bs(day, df=4)"},
    "survival": {"survival": "time,event", "adjust": "age"},
}


def simulate_samples(rng, *, repeated):
    """Return 40 independent samples, or 20 donors with 2 to 5 samples each. Only `day` varies within a donor."""
    donor_count = 20 if repeated else 40
    donors = pd.DataFrame(
        {
            "condition": rng.permutation(np.resize(["control", "case"], donor_count)),
            "rare": rng.permutation(np.resize(list("baaaaa"), donor_count)),
            "stage": rng.permutation(np.resize(list("abcd"), donor_count)),
            "age": rng.normal(50, 10, donor_count),
            "crp": rng.lognormal(size=donor_count),
            "time": rng.exponential(size=donor_count),
            "event": rng.permutation(np.arange(donor_count) % 4 > 0),
        }
    )
    samples = donors.loc[donors.index.repeat(rng.integers(2, 6, donor_count) if repeated else 1)]
    return samples.reset_index(names="donor").rename(index=str).assign(day=rng.uniform(0, 30, len(samples)))


def simulate_noise(rng, samples, kind):
    shape, donors = (len(samples), RESPONSE_COUNT), samples["donor"].to_numpy()
    noise = (rng.normal(size=shape) + rng.normal(size=shape)[donors]) / 2**0.5
    if kind == "outlier":
        noise[rng.integers(len(samples), size=RESPONSE_COUNT), np.arange(RESPONSE_COUNT)] = 12
    return np.exp(noise) if kind == "lognormal" else noise


def compute_parametric_p_values(y, hypothesis):
    matrix, q = hypothesis.matrix, hypothesis.tested_count
    clusters = np.arange(len(y)) if hypothesis.donors is None else pd.factorize(hypothesis.donors)[0]
    if hypothesis.survival is not None:
        means = (compute_cluster_means(part, clusters) for part in (y, matrix[:, 1:-1]))
        return run_cox_test(*means, hypothesis.survival).p_value
    return (
        run_linear_test(y, matrix, q) if hypothesis.donors is None else run_mixed_test(y, matrix, q, clusters)
    ).p_value


def format_rates(p_values):
    """Give the rates at both levels, marked + or - if they are outside the 99% binomial bounds."""
    counts = (np.ravel(p_values)[:, None] < LEVELS).sum(axis=0)
    lower, upper = stats.binom.interval(0.99, np.size(p_values), LEVELS)
    marks = np.select([counts > upper, counts < lower], ["+", "-"], " ")
    return "/".join(f"{rate:.4f}{mark}" for rate, mark in zip(counts / np.size(p_values), marks, strict=True))


def measure_design(name, *, repeated):
    rng, results = np.random.default_rng(0), {}
    for _ in range(DRAW_COUNT):
        samples = simulate_samples(rng, repeated=repeated)
        design = Design.from_samples(samples, DesignOptions(**DESIGNS[name]))
        hypothesis = design.build_hypothesis(design.terms[-1], samples.index)
        responses = {kind: simulate_noise(rng, samples, kind) for kind in ("normal", "outlier", "lognormal")}
        signal = np.linalg.qr(hypothesis.matrix).Q[:, -1:]
        responses["effect"] = simulate_noise(rng, samples, "normal") + (4 if repeated else 3) * signal
        for kind, y in responses.items():
            ours = run_term_test(pd.DataFrame(y, samples.index), hypothesis, design)[0]["p_value"]
            results.setdefault(kind, []).append([ours, compute_parametric_p_values(y, hypothesis)])
    power, parametric_power = (np.array(results.pop("effect")) < 0.05).mean(axis=(0, 2))
    rates = "  ".join(f"{kind} {format_rates(np.array(own)[:, 0])}" for kind, own in results.items())
    print(
        f"{name + ', donors' * repeated:30} {rates}  (parametric with the outlier "
        f"{format_rates(np.array(results['outlier'])[:, 1])})  power {power:.2f} of {parametric_power:.2f}",
        flush=True,
    )


def measure_rank_test_power():
    """Compare the default test of two groups of 12 with the linear model, which a formula selects."""
    rng, is_case, shape = np.random.default_rng(0), np.arange(24) < 12, (24, 2000)
    samples, normal = pd.DataFrame({"case": is_case}).rename(index=str), rng.normal(size=shape)
    contaminated = normal * np.where(rng.random(shape) < 0.1, 5, 1)
    for kind, noise in {"normal": normal, "contaminated": contaminated, "lognormal": np.exp(normal)}.items():
        values = pd.DataFrame(noise + 1.2 * is_case[:, None], samples.index)
        ranks, linear = (
            (cc.associate(values, metadata=samples, **{keyword: "case"})[["p_value"]].to_numpy() < LEVELS).mean(axis=0)
            for keyword in ("covariates", "formula")
        )
        print(f"Power, {kind} scores: rank test {ranks.round(2)}, linear model {linear.round(2)}", flush=True)


def measure_unequal_variances():
    """Count false positives where the smallest group has twice the standard deviation of the others."""
    rng = np.random.default_rng(0)
    for sizes in ((4, 12), (8, 32), (20, 100), (10, 30, 60)):
        groups = np.repeat(list("abc")[: len(sizes)], sizes)
        samples = pd.DataFrame({"group": groups}).rename(index=str)
        values = pd.DataFrame(rng.normal(size=(len(groups), 4000)) * (1 + (groups == "a"))[:, None], samples.index)
        rates = [
            format_rates(cc.associate(values, metadata=samples, **{keyword: "group"})["p_value"].to_numpy())
            for keyword in ("covariates", "formula")
        ]
        pooled = format_rates(stats.f_oneway(*(part for _, part in values.groupby(groups))).pvalue)
        print(f"Unequal variances, groups of {sizes}: default {rates[0]}, formula {rates[1]}, ANOVA {pooled}")


def measure_combined_effects():
    rng = np.random.default_rng(0)
    for study_count in (2, 3, 6):
        studies = np.repeat(np.arange(study_count), 30)
        samples = pd.DataFrame({"group": np.resize(["a", "b"], len(studies))}).rename(index=str)
        design, rates = Design.from_samples(samples, DesignOptions(covariate="group")), []
        for spread in (0, 0.5):
            effects = rng.normal(0, spread, (study_count, 2000))[studies] * (samples[["group"]] == "b").to_numpy()
            values = pd.DataFrame(rng.normal(size=effects.shape) + effects, samples.index).rename(columns=str)
            tests = analyze_contrasts(values, design, pd.Series(studies, samples.index), standardize=True).associations
            rates.append(f"effects of SD {spread}: {format_rates(tests.loc[tests['study'] == COMBINED, 'p_value'])}")
        print(f"{study_count} studies combined, {'  '.join(rates)}", flush=True)


def read_composition(name):
    directory = PUBLIC_DATA / "atlas" / "scecoda_compositions"
    return [pd.read_table(directory / f"{name}_{part}.tsv", index_col=0) for part in ("cell_counts", "samples")]


def format_clustered_rates(p_values):
    """Give the rates with their standard errors, from shuffles x cell types. The types of a shuffle are correlated."""
    rates = (np.array(p_values)[..., None] < LEVELS).mean(axis=1)
    return "/".join(f"{mean:.4f} (SE {error:.4f})" for mean, error in zip(rates.mean(0), stats.sem(rates), strict=True))


def measure_shuffled_labels(shuffle_count=150):
    rng = np.random.default_rng(0)
    counts, samples = read_composition("stephenson")
    order = "severity=Healthy,Asymptomatic,Mild,Moderate,Severe,Critical"
    shuffles = [samples[["severity"]].set_axis(rng.permutation(samples.index)) for _ in range(3 * shuffle_count)]
    p_values = [cc.associate(counts, ordinal=order, metadata=own, composition=True)["p_value"] for own in shuffles]
    print(f"Stephenson, shuffled severity trend: {format_clustered_rates(p_values)}", flush=True)

    counts, samples = read_composition("gongsharma")
    samples["day"] = samples["visit"].str.extract(r"Day (\d+)", expand=False).astype(float)
    labels = samples.groupby("donor")["cmv"].first()
    for time_column in ("day", "visit"):
        p_values = {}
        for _ in range(shuffle_count):
            own = samples[["donor", time_column]]
            own = own.assign(cmv=own["donor"].map(labels.set_axis(rng.permutation(labels.index))))
            design = Design.from_samples(own, DesignOptions(formula=f"cmv * {time_column}"))
            design = replace(design, terms=[design.terms[0], design.terms[2]], conditional_terms=[])
            for term, tests in compute_composition_tests(counts, design).groupby("covariate"):
                p_values.setdefault(term, []).append(tests["p_value"])
        for term, own in p_values.items():
            print(f"Gong and Sharma, shuffled donors, {term}: {format_clustered_rates(own)}", flush=True)


def measure_expansion(repeat_count=40):
    """Expand one type fivefold in a random half of real samples, at a fixed number of cells."""
    rng, (counts, _) = np.random.default_rng(0), read_composition("adams")
    for type_count in (5, 20):
        common, rows = counts[counts.mean().nlargest(type_count).index], []
        for _ in range(repeat_count):
            groups = pd.DataFrame({"group": rng.permutation(np.resize(["a", "b"], len(common)))}, common.index)
            expanded, shares = rng.choice(common.columns), common + 0.5
            shares[expanded] *= np.where(groups["group"] == "b", 5, 1)
            shares = shares.div(shares.sum(axis="columns"), axis="index")
            drawn = pd.DataFrame(rng.multinomial(5000, shares), common.index, common.columns)
            for method, values in (("reference", drawn), ("CLR", compute_centred_log_ratios(drawn))):
                tests = cc.associate(values, "group", metadata=groups, composition=method == "reference")
                is_found, is_true = tests["p_adjusted"] < 0.05, tests["factor"] == expanded
                rows.append((method, is_found[is_true].item(), is_found[~is_true].mean()))
        means = pd.DataFrame(rows, columns=["method", "expanded", "others"]).groupby("method").mean().round(3)
        print(f"One of {type_count} types expands; share found: {means.to_dict('index')}", flush=True)


def measure_baseline_intervals(repeat_count=200):
    """Count how often the interval of a representation that is pure noise holds the value of chance."""
    rng = np.random.default_rng(0)
    for sample_count in (24, 80):
        samples = pd.DataFrame({"group": np.resize(["a", "b"], sample_count)}).rename(index=str)
        design = Design.from_samples(samples, DesignOptions(covariate="group"))
        noise = {n: pd.DataFrame(rng.normal(size=(sample_count, 5)), samples.index) for n in range(repeat_count)}
        table = compute_baselines(noise, design)
        print(
            f"Baselines of noise, {sample_count} samples: mean AUROC {table['value'].mean():.2f}; interval above "
            f"0.5 in {(table['lower'] > 0.5).mean():.1%} and below in {(table['upper'] < 0.5).mean():.1%}"
        )


def time_analyses(name, model, limit, **options):
    start = time.process_time()
    design, model = build_model_design(model, DesignOptions(**options)), replace(model, analyses={})
    for analysis in (AssociationAnalysis, DiagnosticAnalysis, BaselineAnalysis, CompositionAnalysis):
        tables = analysis().run(AnalysisContext(model=model, design=design, studies=None, seed=0))
        model = replace(model, analyses=model.analyses | tables)
    seconds = time.process_time() - start
    print(f"Always-on analyses, {name}: {seconds:.2f} CPU s (target {limit} s: {format_verdict(seconds <= limit)})")


def measure_times():
    directory = PUBLIC_DATA / "atlas"
    files = {f"COVID-19 cohort {n}": f"covid_pbmc_two_cohorts/cohort{n}_pseudobulk.h5ad" for n in (1, 2)}
    for name, file in (files | {"Kang": "kang2018_ifnb/cells_16samples.h5ad"}).items() if directory.is_dir() else ():
        model = cc.find_programs(directory / file, sample="sample", cell_type="cell_type")
        time_analyses(name, model, 0.5, covariate="condition")

    rng, index = np.random.default_rng(0), pd.Index([f"s{n}" for n in range(1000)], name="sample")
    donors, scores = rng.integers(400, size=1000), rng.normal(size=(1000, 20))
    samples = pd.DataFrame({"donor": donors, "condition": donors % 2 == 0, "age": 20.5 + donors % 61}, index)
    samples = samples.assign(pool=rng.integers(75, size=1000), **{f"x{n}": rng.normal(size=1000) for n in range(10)})
    views = {
        f"type{n}": pd.DataFrame(scores @ rng.normal(size=(20, 2000)) + rng.normal(0, 4, (1000, 2000)), index)
        for n in range(25)
    }
    model = cc.fit_programs(
        {name: view.add_prefix("gene") for name, view in views.items()}, n_factors=20, metadata=samples
    )
    model.preparation["cell_counts"] = pd.DataFrame(rng.poisson(50, (1000, 25)), index, list(views))
    time_analyses("1,000 samples x 25 types x 2,000 genes", model, 3, covariate=["condition", "age"])


def run():
    print(f"Null rates at 0.05/0.005 in {DRAW_COUNT * RESPONSE_COUNT:,} runs; + or - is outside 99% binomial bounds.")
    for name in DESIGNS:
        for repeated in (False, True):
            measure_design(name, repeated=repeated)
    measure_rank_test_power()
    measure_unequal_variances()
    measure_combined_effects()
    measure_baseline_intervals()
    if PUBLIC_DATA.is_dir():
        measure_shuffled_labels()
        measure_expansion()
    measure_times()

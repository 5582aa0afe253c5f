"""Simulated counts, and edgeR's time and answers on them, for the benchmarks of count statistics."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from cellchoir.stats.multiple_testing import adjust_p_values

# The clock leaves out start-up and files. edgeR is spared the tagwise dispersions, which the test does not use.
SCRIPT = """
suppressMessages(library(edgeR))
shape <- scan("shape", quiet = TRUE)
counts <- matrix(readBin("counts", "double", shape[1] * shape[2]), shape[1])
designs <- array(readBin("designs", "double", prod(shape[2:4])), shape[c(3, 2, 4)])
seconds <- system.time({
    data <- calcNormFactors(DGEList(counts))
    tables <- lapply(seq_len(shape[4]), function(i) {
        design <- t(designs[, , i])
        glmQLFTest(glmQLFit(estimateDisp(data, design, tagwise = FALSE), design))$table
    })
})[["elapsed"]]
writeBin(c(seconds, sapply(tables, `[[`, "logFC"), sapply(tables, `[[`, "PValue")), "answers")
"""


def is_edger_installed():
    """Say whether R has edgeR, and print a line if it has not."""
    command = ["Rscript", "-e", "library(edgeR)"]
    if shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode:
        return True
    print("Skipped: this needs R with edgeR (Debian: apt install r-bioc-edger).")
    return False


def run_edger_tests(counts, designs):
    """Test the last column of each design after one TMM; return seconds, log2 fold changes and p-values."""
    n_samples, n_genes = counts.shape
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        np.savetxt(directory / "shape", [n_genes, n_samples, designs[0].shape[1], len(designs)], fmt="%d")
        counts.astype(float).tofile(directory / "counts")
        np.array(designs, dtype=float).tofile(directory / "designs")
        (directory / "script.R").write_text(SCRIPT)
        subprocess.run(["Rscript", "script.R"], cwd=directory, check=True)
        answers = np.fromfile(directory / "answers")
    return answers[0], *answers[1:].reshape(2, len(designs), n_genes)


def simulate_counts(n_genes, groups, *, blocks=None):
    """Draw about 100 counts a gene; a tenth of the genes shift in each group, and all shift a little in each block."""
    rng = np.random.default_rng(0)
    base = rng.normal(0, 1.7, n_genes)
    shape = groups.max() + 1, n_genes
    log_rates = base + (rng.normal(0, 1.5, shape) * (rng.random(shape) < 0.1))[groups]
    if blocks is not None:
        log_rates += rng.normal(0, 0.3, (blocks.max() + 1, n_genes))[blocks]
    means = 20 * np.exp(log_rates) * rng.lognormal(0, 0.7, (len(groups), 1))
    dispersion = (0.05 + 0.2 / (1 + np.exp(base))) * rng.lognormal(0, 0.5, n_genes)
    return rng.negative_binomial(1 / dispersion, 1 / (1 + dispersion * means))


def describe_agreement(actual, expected, *, max_fdr, min_fold_change=-np.inf):
    """Describe how well two pairs of log2 fold changes and p-values agree."""
    a, b = ((adjust_p_values(p) < max_fdr) & (change > min_fold_change) for change, p in (actual, expected))
    r = np.corrcoef(actual[0].ravel(), expected[0].ravel())[0, 1]
    return f"fold changes r = {r:.6f}, Jaccard {(a & b).sum() / (a | b).sum():.4f} on {b.sum():,} calls"

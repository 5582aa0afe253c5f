"""V-scRNAseq: the Bayesian deconvolution of Tejima et al. (2024), with a virtual transcriptome for each cell type."""

from cellchoir.deconvolution.methods.vscrnaseq.workflow import estimate_fractions as estimate_fractions

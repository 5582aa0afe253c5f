"""Matching of genes, cell-type labels, sample names and column names."""

"""Deconvolution of spatial transcriptomics spots with a count likelihood."""

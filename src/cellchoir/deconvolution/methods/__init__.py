"""Deconvolution methods. None imports another."""

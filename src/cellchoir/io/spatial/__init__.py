"""Spatial transcriptomics data: positions, images and counts of slides."""

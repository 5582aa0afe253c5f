"""Pseudobulk profiles to the views of the factor model."""

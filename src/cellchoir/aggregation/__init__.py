"""Cells streamed into pseudobulk profiles and deconvolution references."""

"""`choir`, the default method: a robust fit of marker genes on a log scale, with effects shared by the cohort."""

from cellchoir.deconvolution.methods.choir.workflow import estimate_fractions

__all__ = ["estimate_fractions"]

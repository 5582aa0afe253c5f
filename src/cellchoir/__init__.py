"""Multicellular programs and cell-count deconvolution.

The public names are listed in `__init__.pyi`, and each is imported on first use.
"""

from types import FunctionType

import lazy_loader

# Bound now, because importing the module of the same name later would hide the function.
from cellchoir.load import load as load

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    """Import a public name. This is the one place where BLAS threads are limited: around every public function."""
    value = _import_name(name)
    if isinstance(value, FunctionType):
        from cellchoir.stats.threads import limit_blas_threads

        value = globals()[name] = limit_blas_threads()(value)
        value.__module__ = __name__  # So that pickle finds the wrapper.
    return value

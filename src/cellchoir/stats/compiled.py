"""Numba compilation of kernels."""

from collections.abc import Callable
from typing import Any

import numba

# LLVM's fast-math flags, without those that assume finite values.
_FASTMATH_FLAGS = {"reassoc", "contract", "arcp", "nsz", "afn"}


def compile_kernel[F: Callable[..., Any]](*, fastmath: bool = False) -> Callable[[F], F]:
    """Compile a kernel on its first call, with NumPy's error model and without the GIL, and cache it on disk."""

    def decorate(kernel: F) -> Any:
        options: dict[str, Any] = {"nogil": True, "fastmath": fastmath and _FASTMATH_FLAGS, "error_model": "numpy"}
        try:
            return numba.njit(cache=True, **options)(kernel)
        except RuntimeError:  # Neither the install nor the home directory can be written, as in many containers.
            return numba.njit(**options)(kernel)

    return decorate

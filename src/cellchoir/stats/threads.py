"""Thread limits: parallelism across independent array operations, and none inside thin matrix products."""

import importlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_MAX_THREADS = 4  # More would mostly wait for the GIL.


@cache
def _get_controller() -> Any:
    # Finding the loaded libraries takes milliseconds, a large part of a small fit. SciPy has a BLAS of its own.
    importlib.import_module("scipy.linalg")
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread in a `with` block or a decorated function.

    Thin products and factorisations run several times slower on more, and far slower if other jobs share the cores.
    """
    with _get_controller().limit(limits=1, user_api="blas"):
        yield


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T], *, max_pending: int | None = None) -> list[R]:
    """Map a function that spends its time in NumPy, on the cores that this process may use.

    `max_pending` limits how many items are taken from `items` before they are done, and so their memory.
    """
    with limit_blas_threads(), ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(function, items, buffersize=max_pending))

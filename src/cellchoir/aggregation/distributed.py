"""Sum an atlas on a Dask cluster: a task for each range of rows or columns of each file."""

import pickle
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cellchoir.aggregation.compressed_rows import CompressedRows
from cellchoir.aggregation.summation import STEP, GroupSummation
from cellchoir.errors import InputError
from cellchoir.extras import import_extra
from cellchoir.io.single_cell.atlas import Cells
from cellchoir.io.single_cell.files import FilePart
from cellchoir.progress import attach_listener, track_step

distributed = import_extra("distributed", extra="dask")

type PartialSums = tuple[np.ndarray, CompressedRows]  # The groups that occur in a task, and their sums.

_MIN_TASK_VALUES, _MAX_TASK_VALUES = 1 << 22, 1 << 27
_TASKS_PER_THREAD = 4
_MAX_UNMERGED_ROWS_PER_GROUP = 3


def sum_on_cluster(cells: Cells, groups: np.ndarray, group_count: int) -> CompressedRows:
    """Do what `sum_by_group` does, on the workers of `cells.scheduler`, a `distributed.Client` or an address.

    Tasks only read, and each result is added once, so a task that Dask repeats after losing a worker changes nothing.
    """
    groups = groups.astype(np.min_scalar_type(-group_count))  # They are serialised with each task.
    results: list[PartialSums] = []
    with _connect_client(cells.scheduler) as client, track_step(STEP, total=cells.matrix.n_values) as advance:
        for value_count, result in _run_tasks(client, cells, groups):
            results.append(result)
            if sum(len(present) for present, _ in results) > _MAX_UNMERGED_ROWS_PER_GROUP * group_count:
                results = [(np.arange(group_count), _merge_results(results, group_count))]
            advance(value_count)
    return _merge_results(results, group_count)


def sum_lines(part: FilePart, lines: range, groups: np.ndarray, column_count: int) -> PartialSums:
    """Sum a range of one file's rows or columns. `groups` has the group of each row that is read."""
    present = np.unique(groups[groups >= 0])
    first_row = lines.start if part.counts.by_row else 0
    local_groups = np.where(groups >= 0, np.searchsorted(present, groups), -1)
    with attach_listener(lambda *_: nullcontext(lambda _: None)):  # The caller reports the progress.
        summation = GroupSummation(local_groups, len(present), column_count)
        return present, summation.run([replace(part, rows=slice(-first_row, len(groups)))], lines=lines)


@dataclass(frozen=True)
class _Task:
    """Arguments of `sum_lines`, which runs when they are unpickled.

    Dask receives only `pickle.loads` and bytes. The scheduler thus needs no cellchoir, and on a worker without it the
    task raises `ImportError`. A task that Dask itself cannot deserialise would never finish.
    """

    arguments: tuple[FilePart, range, np.ndarray, int]

    def __reduce__(self) -> tuple[Any, ...]:
        return sum_lines, self.arguments


def _merge_results(results: list[PartialSums], group_count: int) -> CompressedRows:
    groups, sums = zip(*results, strict=True)
    return CompressedRows.concatenate(sums).merge_rows(np.concatenate(groups).astype(np.int64), group_count)


def _run_tasks(client: Any, cells: Cells, groups: np.ndarray) -> Iterator[tuple[float, PartialSums]]:
    """Yield the approximate number of values that each task read, and its result."""
    max_pending = _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
    task_values = min(max(cells.matrix.n_values // max_pending, _MIN_TASK_VALUES), _MAX_TASK_VALUES)
    pending: dict[Any, float] = {}
    completed: Any = distributed.as_completed(loop=client.loop)

    def receive_result() -> tuple[float, PartialSums]:
        future = next(completed)
        result = future.result()
        return pending.pop(future), result

    try:
        for part in cells.matrix.parts:
            counts, part_groups = part.counts, groups[part.rows]
            for lines in counts.split_lines(task_values):
                task_groups = part_groups[lines.start : lines.stop] if counts.by_row else part_groups
                arguments = replace(part, measured=None), lines, task_groups, cells.matrix.shape[1]
                value_count = counts.n_values * len(lines) / counts.shape[0 if counts.by_row else 1]
                if not counts.on_disk:  # Sending it would take longer than summing it.
                    yield value_count, sum_lines(*arguments)
                    continue
                with warnings.catch_warnings():
                    # Dask recommends scattering the groups, but scattered data is lost with its worker.
                    warnings.filterwarnings("ignore", "Sending large graph")
                    future = client.submit(pickle.loads, pickle.dumps(_Task(arguments)), pure=False)
                pending[future] = value_count
                completed.add(future)
                if len(pending) >= max_pending:  # Results are large, so the number in flight is bounded.
                    yield receive_result()
        while pending:
            yield receive_result()
    except distributed.KilledWorker as error:
        raise InputError(f"Workers keep dying on {cells.name}. Give each more memory, or use no scheduler.") from error
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A Dask worker cannot import cellchoir ({error}). Install this version of it on every worker."
        ) from error
    finally:
        client.cancel(list(pending))


@contextmanager
def _connect_client(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, distributed.Client):
        yield scheduler
        return
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {scheduler!r} ({error}). Give its address, as tcp://HOST:PORT."
        ) from error
    with client:
        yield client

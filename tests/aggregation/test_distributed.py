import os
import signal
import socket
from contextlib import nullcontext

import numpy as np
import pytest
from anndata import AnnData
from scipy import sparse
from typer.testing import CliRunner

import cellchoir as cc
from cellchoir import progress
from cellchoir.cli import app

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
COLUMNS = {"sample": "sample", "cell_type": "type"}


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def parts(tiny_atlas, monkeypatch):
    monkeypatch.setattr("cellchoir.aggregation.distributed._MAX_TASK_VALUES", 200)
    tiny_atlas.obs.loc[tiny_atlas.obs_names[:20], "type"] = None
    return [tiny_atlas[:80], tiny_atlas[80:160, :2:-1], tiny_atlas[160:, 5:]]


@pytest.fixture
def files(parts, tmp_path):
    paths = [tmp_path / f"{name}.h5ad" for name in "abc"]
    for part, path, storage in zip(parts, paths, (sparse.csr_array, sparse.csc_array, np.array), strict=True):
        AnnData(storage(part.X), part.obs.copy(), part.var).write_h5ad(path)
    return paths


def test_a_client_gives_the_sums_of_files_and_of_memory(client, parts, files, assert_sums):
    assert_sums(cc.pseudobulk([*files[:2], parts[2]], **COLUMNS, scheduler=client), *parts)
    assert client.status == "running"


def test_the_command_takes_an_address(client, parts, files, assert_sums, tmp_path):
    options = ["--sample=sample", "--cell-type=type", f"--scheduler={client.scheduler.address}"]
    done = CliRunner().invoke(app, ["pseudobulk", *map(str, files), *options, f"--out={tmp_path}/out"])
    assert done.exit_code == 0, done.output
    assert_sums(cc.load(tmp_path / "out"), *parts)


def test_a_workers_refusal_reaches_the_caller(client, tiny_atlas, tmp_path):
    tiny_atlas.X[200, 3] = -1
    tiny_atlas.write_h5ad(tmp_path / "a.h5ad")
    with pytest.raises(cc.InputError, match="negative values"):
        cc.pseudobulk(tmp_path / "a.h5ad", **COLUMNS, layer="X", scheduler=client)


def test_a_worker_without_cellchoir_is_reported(client, files):
    def set_module(module):
        import sys

        sys.modules.pop("cellchoir.aggregation.distributed", None)
        sys.modules.update(module)

    client.run(set_module, {"cellchoir.aggregation.distributed": None})
    try:
        with pytest.raises(cc.InputError, match="worker cannot import cellchoir"):
            cc.pseudobulk(files, **COLUMNS, scheduler=client)
    finally:
        client.run(set_module, {})


def test_losing_a_worker_changes_no_sum(client, parts, files, assert_sums):
    worker_ids, results = list(client.run(os.getpid).values())[:1], []

    def kill_after_the_first_answers(amount):
        results.append(amount)
        if len(results) == 3:
            os.kill(worker_ids.pop(), signal.SIGKILL)

    with progress.attach_listener(lambda *_: nullcontext(kill_after_the_first_answers)):
        profiles = cc.pseudobulk(files, **COLUMNS, scheduler=client)
    assert not worker_ids
    assert len(results) > 15
    assert_sums(profiles, *parts)


def test_an_address_where_nothing_listens_is_refused(tiny_atlas):
    with socket.socket() as closed, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(cc.InputError, match="No Dask scheduler answers"):
            cc.pseudobulk(tiny_atlas, **COLUMNS, scheduler=f"tcp://127.0.0.1:{closed.getsockname()[1]}")

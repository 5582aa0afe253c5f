import csv
import errno
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import h5py
import pandas as pd
import pytest
from filelock import FileLock

import cellchoir as cc
from cellchoir.exclusions import concat_exclusions
from cellchoir.results import base as results
from cellchoir.results import staging
from cellchoir.results.base import Result
from cellchoir.results.directory import check_output_directory, open_output_directory
from cellchoir.results.run_record import write_run_record


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Example(Result):
    KIND = "example"
    table: pd.DataFrame

    def tables(self):
        return {"table": self.table} | super().tables()


def build_example(label):
    return Example(table=pd.DataFrame({"name": [label], "value": -1.5}), dropped=concat_exclusions(), settings={})


def read_contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def out(tmp_path):
    build_example("old").save(tmp_path / "out")
    return tmp_path / "out"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_force_replaces_a_result(out, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "_exchange_directories", lambda *_: False)
    with pytest.raises(cc.InputError, match=r"earlier result.*--force"):
        build_example("new").save(out)
    build_example("new").save(out, force=True)
    assert Example.read_files(out).table["name"].item() == "new"
    assert list_names(out.parent) == ["out"]


def test_force_removes_no_input_and_no_file_of_the_users(out, tmp_path, monkeypatch):
    with pytest.raises(cc.InputError, match="would remove the input"):
        check_output_directory(out, force=True, inputs=[out / "table.tsv"])
    (out / "notes.txt").touch()
    for directory, message in (
        (out, r"did not write: 'notes\.txt'"),
        (tmp_path, "not empty"),
        (out / "notes.txt", "file"),
    ):
        with pytest.raises(cc.InputError, match=message):
            build_example("new").save(directory, force=True)
    monkeypatch.chdir(out)
    with pytest.raises(cc.InputError, match="current directory"):
        build_example("new").save(".", force=True)


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize(
    ("owner", "name", "nth"),
    [
        (Path, "mkdir", 1),
        (h5py.Group, "create_dataset", 1),
        (results, "write_table", 1),
        (results, "write_table", 2),
        (Path, "write_text", 1),
        (Path, "rename", 1),
        (Path, "rename", 2),
    ],
)
def test_a_fault_at_any_write_leaves_the_old_result(out, monkeypatch, fault, owner, name, nth):
    before, real, calls = read_contents(out), getattr(owner, name), []

    def fail_nth_call(*args, **options):
        calls.append(args)
        if len(calls) == nth:
            raise fault
        return real(*args, **options)

    monkeypatch.setattr(owner, name, fail_nth_call)
    monkeypatch.setattr(staging, "_exchange_directories", lambda *_: False)
    with pytest.raises(cc.InputError if isinstance(fault, OSError) else KeyboardInterrupt):
        build_example("new").save(out, force=True)
    assert read_contents(out) == before
    assert list_names(out.parent) == ["out"]


# A forked child for each step, killed as that step begins. Audit hooks see every open, rename and removal.
KILL_AT_EACH_STEP = """
import itertools, os, signal, sys
from pathlib import Path
from cellchoir.results.directory import open_output_directory
from cellchoir.results.run_record import write_run_record

out = Path(sys.argv[1])

def save(text):
    with open_output_directory(out, force=True) as folder:
        for name in "ab":
            (folder / name).write_text(text)
        write_run_record(folder, kind="example", settings={})

def die_at(nth, steps=itertools.count()):
    def hook(event, args):
        is_step = event.startswith(("os.", "ctypes.")) or (event == "open" and "cellchoir-" in str(args[0]))
        if is_step and event != "os.kill" and next(steps) == nth:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for nth in itertools.count():
    save("old")
    assert os.listdir(out.parent) == [out.name], os.listdir(out.parent)
    if not (child := os.fork()):
        die_at(nth)
        save("new")
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert (out / "run.json").exists()
    print((out / "a").read_text() + (out / "b").read_text(), flush=True)
    if not os.WIFSIGNALED(status):
        break
"""


def test_a_kill_at_any_step_leaves_a_whole_result_and_is_cleaned_up(tmp_path):
    command = [sys.executable, "-c", KILL_AT_EACH_STEP, tmp_path / "out"]
    seen = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert len(seen) > 10
    assert set(seen) == {"oldold", "newnew"}


def test_the_backup_of_a_killed_run_is_restored(out):
    before = read_contents(out)
    (staging_directory := out.with_name(".out.cellchoir-abcd1234")).mkdir()
    out.rename(staging_directory / "old-out")
    with pytest.raises(cc.InputError, match="earlier result"):
        build_example("new").save(out)
    assert read_contents(out) == before
    assert list_names(out.parent) == ["out"]


@pytest.mark.parametrize("force", [False, True])
def test_concurrent_runs_to_one_directory_do_not_mix(tmp_path, force):
    barrier, first_started = threading.Barrier(2, timeout=30), threading.Event()

    def run(name):
        assert name == "a" or first_started.wait(30)
        with open_output_directory(tmp_path / "out", force=force) as directory:
            (directory / name).touch()
            first_started.set()
            write_run_record(directory, kind="example", settings={})
            barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        errors = [error for job in [pool.submit(run, name) for name in "ab"] if (error := job.exception())]
    assert list_names(tmp_path / "out") in (["a", "run.json"], ["b", "run.json"])
    assert list_names(tmp_path) == ["out"]
    assert all(isinstance(error, cc.InputError) for error in errors)
    assert len(errors) <= 1 if force else len(errors) == 1


@pytest.mark.parametrize("label", ["=SUM(A1)", "+1", "-CD4", "@x", "\t=1", "\r=1", " =1", "\n=1"])
def test_formulas_are_escaped_and_round_trip(tmp_path, label):
    table = pd.DataFrame({label: [label], "kind": pd.Categorical([label]), "n": pd.Categorical([-1]), "x": -1.5})
    Example(table=table, dropped=concat_exclusions(), settings={}).save(tmp_path / "out")
    with (tmp_path / "out" / "table.tsv").open(newline="") as file:
        header, row = csv.reader(file, delimiter="\t")
    assert [header[0], *row] == [f"'{label}"] * 3 + ["-1", "-1.5"]
    pd.testing.assert_frame_equal(Example.read_files(tmp_path / "out").table, table)


def test_load_refuses_what_it_cannot_open(out):
    record = json.loads((out / "run.json").read_text())
    for change, message in (
        ({"format_version": 99}, "format 99.*Upgrade"),
        ({"kind": "weights"}, "incomplete or damaged"),
        ({"kind": "pseudobulk"}, "incomplete or damaged"),
        ({"kind": "demo"}, "not one result"),
    ):
        (out / "run.json").write_text(json.dumps(record | change))
        with pytest.raises(cc.InputError, match=message):
            cc.load(out)
    with pytest.raises(cc.InputError, match="not a result directory"):
        cc.load(out.parent)


@pytest.mark.parametrize("name", [".DS_Store", "._table.tsv", "Thumbs.db", ".ipynb_checkpoints/table-checkpoint.tsv"])
def test_files_of_a_file_manager_do_not_block_force(out, name):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).touch()
    build_example("new").save(out, force=True)
    assert Example.open(out).table["name"].item() == "new"


def test_a_directory_with_only_system_files_is_empty(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / ".DS_Store").touch()
    build_example("new").save(tmp_path / "out")
    assert Example.open(tmp_path / "out").table["name"].item() == "new"


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS])
def test_a_file_system_without_locks_gets_the_result(out, monkeypatch, code):
    def fail(*_):
        raise OSError(code, "no locks")

    (live_run := out.with_name(".out.cellchoir-abcd1234")).mkdir()
    monkeypatch.setattr("fcntl.flock", fail)
    with open_output_directory(out, force=True) as directory:
        assert not directory.is_relative_to(out.parent)  # HDF5 could not create its file there.
        build_example("new").write_files(directory)
        write_run_record(directory, kind="example", settings={})
    assert Example.open(out).table["name"].item() == "new"
    assert list_names(out.parent) == [live_run.name, "out"]


def test_the_staging_directory_has_default_permissions(tmp_path):
    (tmp_path / "plain").mkdir()
    with staging.create_staging_directory(tmp_path / "out") as directory:
        assert directory.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_an_abandoned_directory_is_unlocked_when_it_is_renamed(out, monkeypatch):
    """Windows cannot rename a directory that holds an open file."""
    rename = Path.rename

    def rename_if_unlocked(path, target):
        if (path / "lock").exists():
            with FileLock(path / "lock", blocking=False):
                pass
        return rename(path, target)

    out.with_name(".out.cellchoir-abcd1234").mkdir()
    monkeypatch.setattr(Path, "rename", rename_if_unlocked)
    build_example("new").save(out, force=True)
    assert list_names(out.parent) == ["out"]

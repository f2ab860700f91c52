"""A failed job neither leaves a file that looks complete nor modifies an existing one."""

import contextlib
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jaxdip.errors import FileError, MissingExtraError
from jaxdip.formats.reader import read_events, read_records
from jaxdip.formats.writer import check_output, open_writer, write_events
from tests.sample_events import INFO, make_decay_events, make_z_jets_events

EXTENSIONS = [".lhe", ".lhe.gz", ".h5", ".hepmc"]


def run_script(script, directory):
    command = [sys.executable, "-c", script, directory, *EXTENSIONS]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)


@pytest.fixture
def existing_files(tmp_path):
    """Create files that must be unchanged when the test ends."""
    paths = [tmp_path / f"events{extension}" for extension in EXTENSIONS]
    for path in paths:
        path.write_text("old")
    yield paths
    assert [path.read_text() for path in paths] == ["old"] * len(paths)


def test_invalid_output_paths_are_refused(tmp_path, existing_files, monkeypatch):
    (tmp_path / "directory.lhe").mkdir()
    for name, force, message in [
        ("events.txt", False, "must end in"),
        ("events.lhe", False, "--force"),
        ("missing/events.lhe", False, "does not exist"),
        ("events.lhe/events.lhe", False, "Not a directory"),
        ("directory.lhe", True, "not a regular file"),
        ("a" * 300 + ".lhe", False, "too long"),
    ]:
        with pytest.raises(FileError, match=message):
            check_output(tmp_path / name, force)
    check_output(tmp_path / "EVENTS.LHE.GZ", False)
    for module, name, extra in [("h5py", "new.h5", "hdf5"), ("pyhepmc", "new.hepmc3", "hepmc")]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(MissingExtraError, match=f"pip install.*{extra}"):
            check_output(tmp_path / name, False)


def test_an_unfinished_file_is_removed(tmp_path, existing_files):
    for path in existing_files:
        with open_writer(path, INFO, force=True) as writer:
            writer.write(make_z_jets_events(2200))
        with pytest.raises(KeyboardInterrupt), open_writer(path, INFO, force=True) as writer:
            writer.write(make_z_jets_events(10))
            raise KeyboardInterrupt
    assert set(tmp_path.iterdir()) == set(existing_files)


def test_a_killed_job_leaves_only_hidden_files(tmp_path, existing_files):
    script = """
import contextlib, os, signal, sys
from jaxdip.formats.writer import open_writer
from tests.sample_events import INFO, make_z_jets_events
with contextlib.ExitStack() as stack:
    for ending in sys.argv[2:]:
        stack.enter_context(open_writer(f"{sys.argv[1]}/events{ending}", INFO, True)).write(make_z_jets_events(3000))
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert run_script(script, tmp_path).returncode == -9
    remaining_paths = set(tmp_path.iterdir()) - set(existing_files)
    assert len(remaining_paths) == len(EXTENSIONS)
    for path in remaining_paths:
        assert path.name.startswith(".") and path.suffix == ".part"
        with pytest.raises(FileError):
            read_records(path.rename(tmp_path / path.name[1:].rsplit(".", 2)[0].replace("events", "part")))


def test_a_full_disk_is_an_error_and_leaves_nothing(tmp_path, existing_files):
    # A limit on file sizes fails writes as a full disk does: in the header, midway, and at the last byte.
    script = """
import os, resource, sys
from jaxdip.errors import FileError
from jaxdip.formats.writer import write_events
from tests.sample_events import make_z_jets_events
events, (_, hard) = make_z_jets_events(2200), resource.getrlimit(resource.RLIMIT_FSIZE)
for ending in sys.argv[2:]:
    path = f"{sys.argv[1]}/whole{ending}"
    write_events(path, events)
    size = os.path.getsize(path)
    os.remove(path)
    for limit in (10, size // 2, size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
        try:
            write_events(f"{sys.argv[1]}/events{ending}", events, force=True)
        except FileError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
"""
    result = run_script(script, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("File too large") == len(result.stdout.splitlines()) == 3 * len(EXTENSIONS)
    assert set(tmp_path.iterdir()) == set(existing_files)


def test_a_file_created_during_the_run_is_kept(tmp_path):
    path = tmp_path / "events.lhe"
    with open_writer(path, INFO) as writer:
        path.write_text("another job's")
        with pytest.raises(FileError, match="exists already"):
            writer.finish_file({})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["another job's"]


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_force_and_another_final_name(tmp_path, extension):
    path, partial_path = tmp_path / f"events{extension}", tmp_path / f"events.short{extension}"
    path.write_text("old")
    with open_writer(path, INFO, force=True) as writer:
        writer.write(make_z_jets_events(5))
        writer.finish_file({}, partial_path)
    assert (path.read_text(), len(read_events(partial_path))) == ("old", 5)
    write_events(path, make_z_jets_events(7), force=True)
    assert len(read_events(path)) == 7


def test_invalid_events_leave_no_file(tmp_path, existing_files):
    events = make_z_jets_events(2200)
    non_finite = replace(events, weights=np.where(np.arange(2200) == 5, np.nan, events.weights))
    for path in existing_files:
        with pytest.raises(FileError, match="not finite"):
            write_events(path, non_finite, force=True)
    with open_writer(existing_files[0], INFO, force=True) as writer:
        with pytest.raises(FileError, match="variation"):
            writer.write(make_decay_events(3))
        with contextlib.suppress(FileError):
            writer.write(non_finite)
            writer.finish_file({})
        with pytest.raises(FileError, match=r"not finite|were not written"):
            writer.finish_file({})

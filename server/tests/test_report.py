"""A failure of the machine is not reported as a bug of ours."""

import tempfile
from pathlib import Path

import pytest

from shardline.worker.report import explain


def test_a_write_to_a_full_disk_is_named_even_where_a_library_wraps_it():
    with pytest.raises(OSError, match="No space") as raised:
        Path("/dev/full").write_text("a")
    wrapped = ImportError("a library failed")
    wrapped.__cause__ = raised.value
    for error in (raised.value, wrapped):
        problem, traceback = explain(error)
        assert (problem.cause.startswith("The disk is full"), "TMPDIR" in problem.remedy, traceback) == (
            True,
            True,
            None,
        )


def test_no_usable_temporary_folder_is_named(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", list)
    with pytest.raises(FileNotFoundError) as raised:
        tempfile.gettempdir()
    assert "TMPDIR" in explain(raised.value)[0].remedy

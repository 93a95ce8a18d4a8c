"""No difference between the kernels' C interface and its Python side goes unnoticed."""

import ctypes
from pathlib import Path

import pytest

from shardline.backends.cpu import abi, bindings, ffi
from shardline.errors import Problem


def test_the_generated_bindings_are_current():
    assert Path(bindings.__file__).read_text() == ffi.bindings_of(ffi.open_library()), "run scripts/generate-bindings"


def test_kernels_that_were_built_for_other_bindings_are_refused(monkeypatch, tmp_path):
    stale = tmp_path / "bindings.py"
    stale.write_text(Path(bindings.__file__).read_text().replace("top_p", "min_p"))
    monkeypatch.setattr(bindings, "__file__", str(stale))
    abi._library.cache_clear()
    with pytest.raises(Problem, match="built for other bindings"):
        abi.available_levels()


@pytest.mark.parametrize(("size", "offset"), [(16, 4), (24, 8)])
def test_a_struct_that_ctypes_lays_out_differently_is_refused(size, offset):
    with pytest.raises(TypeError, match=rf"\(16, \[0, 8\]\) in ctypes, but \({size}, \[0, {offset}\]\) in Rust"):

        @ffi.struct(size=size)
        class Pair(ctypes.Structure):
            small: int = ffi.field(ctypes.c_uint32, offset=0)
            large: float = ffi.field(ctypes.c_double, offset=offset)


def test_a_field_that_the_kernels_do_not_have_is_refused():
    with pytest.raises(AttributeError, match="height"):
        bindings.Matrix(height=1)
    with pytest.raises(AttributeError, match="height"):
        bindings.Norm().out.height = 1


def test_a_struct_that_is_filled_by_position_must_have_the_expected_fields():
    with pytest.raises(TypeError, match="is filled with"):
        ffi.check_fields(bindings.Matrix, ("rows", "data", "width"))
    with pytest.raises(TypeError, match="has other fields"):
        ffi.check_fields(bindings.Matrix, ("data", "rows", "width"), ctypes.c_size_t)

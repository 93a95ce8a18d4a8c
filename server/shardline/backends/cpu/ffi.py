"""What the generated `bindings.py` is written in. `server/kernels/src/ffi.rs` is the other half."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, dataclass_transform

Pointer = int | None
_Struct = TypeVar("_Struct", bound=type[ctypes.Structure])


class _Field(NamedTuple):
    ctype: Any
    offset: int


def field(ctype: Any, offset: int) -> Any:
    return _Field(ctype, offset)


@dataclass_transform(eq_default=False, kw_only_default=True)
def struct(size: int) -> Callable[[_Struct], _Struct]:
    """Lays a class's fields out, and fails unless that agrees with Rust. A field that is not given is zero."""

    def lay_out(cls: _Struct) -> _Struct:
        fields = {name: value for name, value in vars(cls).items() if isinstance(value, _Field)}
        cls._fields_ = [(name, value.ctype) for name, value in fields.items()]
        ours = ctypes.sizeof(cls), [getattr(cls, name).offset for name in fields]
        if ours != (theirs := (size, [value.offset for value in fields.values()])):
            raise TypeError(f"the size and offsets of {cls.__name__} are {ours} in ctypes, but {theirs} in Rust")
        return cls

    return lay_out


def function(symbol: Any, result: Any, *arguments: Any) -> Any:
    symbol.restype, symbol.argtypes = result, arguments
    return symbol


def check_fields(struct: type[ctypes.Structure], names: tuple[str, ...], ctype: Any = None) -> None:
    """For a struct that a step fills by position, which is faster than by name. With a `ctype`, all fields have it."""
    if (own := tuple(field[0] for field in struct._fields_)) != names:
        raise TypeError(f"{struct.__name__} has the fields {own}, but is filled with {names}")
    if ctype is not None and any(field[1] is not ctype for field in struct._fields_):
        raise TypeError(f"{struct.__name__} is filled as an array of {ctype.__name__}, but has other fields")


def open_library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).with_name("libshardline_kernels.so")))


def bindings_of(library: ctypes.CDLL) -> str:
    """The source of the `bindings.py` that fits `library`."""
    source: bytes = function(library.shardline_bindings, ctypes.c_char_p)()
    return source.decode()

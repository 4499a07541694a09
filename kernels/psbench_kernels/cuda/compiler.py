"""From a kernel and its arguments to machine code, and to the parameters which that code takes."""

import re
import struct
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode

from psbench_kernels.cuda.grids import THREADS
from psbench_kernels.cuda.jit import cuda

FROM_TABLE = "_from_table"

_FORMATS = dict.fromkeys("bhil", "q") | dict.fromkeys("BHIL", "Q") | {"f": "f4x", "d": "d"}
_SCALARS: dict[type, tuple[str, Callable[[Any], bytes]]] = {
    np.dtype(code).type: (np.dtype(code).name, struct.Struct(f"<{layout}").pack)
    for code, layout in _FORMATS.items()
}
_SCALARS |= {int: _SCALARS[np.int64], type(None): ("none", lambda nothing: bytes(8))}
# By id, since most arrays come back at each step.
_described: dict[int, tuple[str, bytes, Any]] = {}


def flatten(array_type: Any, args: tuple[Any, ...], table: list[bytes]) -> tuple[Any, ...]:
    """Append the parameters for `args`, eight bytes to each, and return each argument's kind.

    Lengths and strides are no part of a kind, so slices share a compilation. Being contiguous is:
    only then does the compiler see that an address is in global memory, and use its instructions.
    """
    kinds = []
    for arg in args:
        kind: Any = type(arg)
        if kind is array_type:
            kind, fields, _ = _described.get(id(arg)) or _describe(arg)
            table.append(fields)
        elif kind in _SCALARS:
            kind, pack = _SCALARS[kind]
            table.append(pack(arg))
        elif kind is tuple:
            kind = flatten(array_type, arg, table)
        else:
            raise TypeError(f"A CUDA kernel takes device arrays, not {kind}.")
        kinds.append(kind)
    return tuple(kinds)


def _describe(array: Any) -> tuple[str, bytes, Any]:
    shape, name = array.shape, id(array)
    kind, pack = _array_kind(array.dtype, len(shape), array.flags.c_contiguous)
    fields = pack(array.size, array.itemsize, array.data.ptr, *shape, *array.strides)
    _described[name] = known = kind, fields, weakref.ref(array, partial(_described.pop, name))
    return known


@cache
def _array_kind(dtype: np.dtype, ndim: int, contiguous: bool) -> tuple[str, Callable[..., bytes]]:
    # Numba's array starts with two pointers that kernels never follow.
    layout = struct.Struct(f"<16x{3 + 2 * ndim}q")
    return f"{dtype.name} {ndim} {'C' if contiguous else 'A'}", layout.pack


def table_bytes(kind: Any) -> int:
    if isinstance(kind, tuple):
        return sum(map(table_bytes, kind))
    _, *array = kind.split()
    return 8 * (5 + 2 * int(array[0]) if array else 1)


def to_ptx(function: Callable[..., None], kinds: tuple[Any, ...], cc: tuple[int, int]) -> str:
    """Compile for a compute capability.

    One entry point has the function's name. Another has `FROM_TABLE` after that name, and takes
    only the address of a table of the parameters.
    """
    signature = tuple(map(_numba_type, kinds))
    ptx, _ = cuda.compile_ptx(function, signature, cc=cc, launch_bounds=THREADS)
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = ptx.replace(mangled, function.__name__)
    return ptx + _reading_a_table(ptx, function.__name__)


def _reading_a_table(ptx: str, name: str) -> str:
    """A copy of the entry point, whose loads of parameter `n` go to byte `8 * n` of the table."""
    entry = re.search(rf"\.entry {name}\(.*?\)(.*?)\{{", ptx, re.DOTALL)
    assert entry is not None
    bounds, body, depth = entry[1], ptx[entry.end() :], 1
    for brace in re.finditer("[{}]", body):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            body = body[: brace.end()]
            break
    body = re.sub(
        rf"ld\.param(\S+\s+[^;\[]+)\[{name}_param_(\d+)(?:\+(\d+))?\]",
        lambda load: f"ld.global.nc{load[1]}[%table+{8 * int(load[2]) + int(load[3] or 0)}]",
        body,
    )
    start = ".reg .b64 %table;\nld.param.u64 %table, [table];\ncvta.to.global.u64 %table, %table;"
    return f"\n.visible .entry {name}{FROM_TABLE}(\n.param .u64 table\n){bounds}{{\n{start}{body}\n"


def to_cubin(ptx: str, cc: tuple[int, int]) -> tuple[bytes, str]:
    """Machine code, and what ptxas says of it. A driver may be too old to assemble this PTX."""
    options = LinkerOptions(arch=f"sm_{cc[0]}{cc[1]}", ptxas_options=["-v"], no_cache=True)
    linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()


def _numba_type(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return cuda.types.Tuple([_numba_type(part) for part in kind])
    name, *array = kind.split()
    element = getattr(cuda.types, name)
    return cuda.types.Array(element, int(array[0]), array[1]) if array else element

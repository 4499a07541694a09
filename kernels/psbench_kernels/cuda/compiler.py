"""From a kernel and its arguments to machine code, and to the parameters which that code takes."""

import re
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode

from psbench_kernels.cuda.grids import THREADS
from psbench_kernels.cuda.jit import cuda

FROM_TABLE = "_from_table"

_SCALARS: dict[type, Any] = {
    np.dtype(code).type: ("scalar", np.dtype(code).type) for code in "bBhHiIlLfd"
}
_SCALARS[int] = _SCALARS[np.int64]
_described: dict[int, tuple[Any, Any, Any]] = {}  # by id, since most arrays come back at each step


def flatten(array_type: Any, args: tuple[Any, ...], parameters: list[Any]) -> tuple[Any, ...]:
    """Append the machine-level parameters for `args`, and return the kind of each argument.

    Lengths and strides are no part of a kind, so slices share a compilation. Being contiguous is:
    only then does the compiler see that an address is in global memory, and use its instructions.
    """
    kinds: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is array_type:
            own, described, _ = _described.get(id(arg)) or _describe(arg)
            parameters += own
            kinds.append(described)
        elif kind in _SCALARS:
            parameters.append(arg)
            kinds.append(_SCALARS[kind])
        elif arg is None:
            parameters.append(0)
            kinds.append(("none",))
        elif kind is tuple:
            kinds.append(("tuple", flatten(array_type, arg, parameters)))
        else:
            raise TypeError(f"A CUDA kernel takes device arrays, not {type(arg)}.")
    return tuple(kinds)


def _describe(array: Any) -> tuple[Any, Any, Any]:
    shape = array.shape
    # Numba's array: two pointers that kernels never follow, and then these fields.
    fields = (0, 0, array.size, array.itemsize, array.data.ptr, *shape, *array.strides)
    kind = "array", array.dtype, len(shape), "C" if array.flags.c_contiguous else "A"
    forgetting = weakref.ref(array, partial(_described.pop, id(array)))
    return _described.setdefault(id(array), (fields, kind, forgetting))


def table_format(kinds: tuple[Any, ...]) -> str:
    """For `struct`: the parameters as a table, with eight bytes to each."""
    fields = []
    for kind in kinds:
        match kind:
            case ("array", _, ndim, _):
                fields.append("q" * (5 + 2 * ndim))
            case ("scalar", scalar_type):
                dtype = np.dtype(scalar_type)
                fields.append({"f": "f4x", "d": "d"}.get(dtype.char, "qQ"[dtype.kind == "u"]))
            case ("tuple", parts):
                fields.append(table_format(parts))
            case _:
                fields.append("q")
    return "".join(fields)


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


def _numba_type(kind: tuple[Any, ...]) -> Any:
    match kind:
        case ("array", dtype, ndim, layout):
            return cuda.types.Array(getattr(cuda.types, dtype.name), ndim, layout)
        case ("scalar", scalar_type):
            return getattr(cuda.types, np.dtype(scalar_type).name)
        case ("tuple", kinds):
            return cuda.types.Tuple([_numba_type(part) for part in kinds])
        case _:
            return cuda.types.none

"""The C API through ctypes. Its functions are read from the header, and take their arguments by name."""

import ctypes
import re
from pathlib import Path

import torch

from ferrule.runtime.library import FOLDER

HEADER = re.sub(
    r"/\*.*?\*/", "", (Path(__file__).parents[2] / "include/ferrule/ferrule.h").read_text(), flags=re.DOTALL
)
library = ctypes.CDLL(str(FOLDER / "libferrule.so"))
library.ferrule_last_error.restype = ctypes.c_char_p

_DTYPES = [
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "float8_e4m3fn",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "bool",
]
TYPES = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "uint64_t": ctypes.c_uint64,
    "size_t": ctypes.c_size_t,
}


def _declarations(text, separator):
    """Each is a name and its type."""
    plain = re.sub(r"void \(\*(\w+)\)[^;]*", r"void* \1", text)
    return [
        re.fullmatch(r"(.*) (\w+)", " ".join(each.split())).groups()[::-1]
        for each in plain.split(separator)
        if each.strip() not in ("", "void")
    ]


STRUCTS = {
    name: _declarations(body, ";") for name, body in re.findall(r"typedef struct (\w+) {(.*?)}", HEADER, re.DOTALL)
}
FUNCTIONS = {
    name: _declarations(parameters, ",")
    for name, parameters in re.findall(r"FERRULE_API [\w *]+?\s+ferrule_(\w+)\((.*?)\);", HEADER, re.DOTALL)
}
for _name, _fields in STRUCTS.items():
    _layout = [(field, TYPES.get(kind, ctypes.c_void_p)) for field, kind in _fields]
    TYPES[_name] = type(_name, (ctypes.Structure,), {"_fields_": _layout})


def _converted(kind, value, kept):
    """A struct is given as a dict, whose other keys do not count, or as a tensor."""
    plain = kind.removeprefix("const ").removesuffix("*")
    if isinstance(value, torch.Tensor):
        sizes = {
            name: (ctypes.c_int64 * value.dim())(*each)
            for name, each in (("shape", value.shape), ("strides", value.stride()))
        }
        value = sizes | {"data": value.data_ptr(), "dtype": _DTYPES.index(str(value.dtype)[6:]), "rank": value.dim()}
    if isinstance(value, dict):
        fields = {name: _converted(each, value[name], kept) for name, each in STRUCTS[plain] if name in value}
        value = TYPES[plain](**fields)
    if isinstance(value, bytes):
        value = ctypes.create_string_buffer(value)
    kept.append(value)
    if not kind.endswith("*"):
        return value if plain in STRUCTS else TYPES[plain](value or 0)
    return ctypes.c_void_p(value if value is None or isinstance(value, int) else ctypes.addressof(value))


class CError(Exception):
    pass


def call(function, /, **named):
    """What is left out is NULL or 0."""
    kept = []
    status = getattr(library, f"ferrule_{function}")(
        *(_converted(kind, named.get(name), kept) for name, kind in FUNCTIONS[function])
    )
    if status != 0:
        raise CError(f"{status}, {library.ferrule_last_error().decode()}")

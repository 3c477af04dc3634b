"""Reads a pickle without importing or calling anything that it names."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import torch

STORAGE_TYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "UntypedStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "QInt32Storage": torch.qint32,
    "QInt8Storage": torch.qint8,
    "QUInt8Storage": torch.quint8,
    "QUInt4x2Storage": torch.quint4x2,
    "QUInt2x4Storage": torch.quint2x4,
}
DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
MAX_DEPTH = 8


class Storage(NamedTuple):
    key: str
    dtype: torch.dtype
    size: int


class Strided(NamedTuple):
    """A tensor, as a view of a storage. The offset and strides count elements."""

    storage: Storage
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Inert(dict[Any, Any]):
    """Stands in for any class or function. It keeps an object's items and attributes, and does nothing."""

    def __init__(self, *arguments: object, **_: object) -> None:
        # An enum is rebuilt from its value, and Python 2 rebuilt an `OrderedDict` from a list.
        if len(arguments) == 1 and isinstance(arguments[0], str):
            self["_val"] = arguments[0]
        elif len(arguments) == 1 and isinstance(arguments[0], list):
            self.update(
                (pair[0], pair[1]) for pair in arguments[0] if isinstance(pair, list) and len(pair) == 2
            )

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def __call__(self, *_: object) -> "Inert":
        return Inert()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def append(self, _: object) -> None:
        pass

    extend = add = append


def _strided(
    storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *rest: object
) -> Strided:
    dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)
    return Strided(storage, dtype, offset, tuple(shape), tuple(strides))


BUILDERS: dict[str, Callable[..., object]] = {
    "_rebuild_tensor": _strided,
    "_rebuild_tensor_v2": _strided,
    "_rebuild_tensor_v3": _strided,
    "_rebuild_parameter": lambda tensor, *_: tensor,
    "_rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "_rebuild_from_type_v2": lambda build, _, arguments, state: build(*arguments),
    "Size": tuple,
}


class Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on whatever it is given, so nothing that can change is shared.
        if module.partition(".")[0] == "torch":
            if name in BUILDERS:
                return partial(BUILDERS[name])
            if dtype := STORAGE_TYPES.get(name) or DTYPES.get(name):
                return dtype
        return type("Inert", (Inert,), {})

    def persistent_load(self, identity: Any) -> Storage | Inert:
        if identity[0] != "storage":
            return Inert()
        _, dtype, key, _, count, *_ = identity
        return self.storages.setdefault(key, Storage(key, dtype, int(count) * dtype.itemsize))


def plain(value: object, depth: int = 0) -> Any:
    """Gives namespaces and OmegaConf's nodes as dictionaries, numbers and text. Anything else is `None`."""
    if isinstance(value, dict) and depth < MAX_DEPTH:
        for wrapped in {"_content", "_val"} & value.keys():
            return plain(value[wrapped], depth + 1)
        return {key: plain(inner, depth + 1) for key, inner in value.items() if isinstance(key, str)}
    return value if isinstance(value, str | int | float) else None

"""Programs, laws and tensors as plain data: a zip of one JSON table and the raw bytes of each array.

A row of the table is a tag and its fields. A field is a JSON scalar, or `[i]` for the value of an earlier row. A
dataclass, named tuple or enum of this package is stored by its name and its fields, so a new one needs no code here.
"""

from __future__ import annotations

import dataclasses
import enum
import importlib
import io
import json
import zipfile
import zlib
from typing import Any

import numpy as np
import torch

from dmmc.errors import Error
from dmmc.ir.nodes import Node, make, ordered
from dmmc.runtime import distributions

FORMAT = 1
# What reading a damaged archive raises. Each of its files has a checksum.
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError)
_TABLE = "table.json"
_PACKAGE = __name__.rsplit(".", 2)[0]
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, frozenset, set)}


def dumps(value: Any, compression: int = zipfile.ZIP_STORED) -> bytes:
    writer, stream = _Writer(), io.BytesIO()
    root = writer.field(value)
    table = json.dumps({"format": FORMAT, "root": root, "rows": writer.rows}, separators=(",", ":"))
    with zipfile.ZipFile(stream, "w") as archive:
        for content, name in [(table.encode(), _TABLE), *writer.files.items()]:
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def loads(content: bytes) -> Any:
    values: list[Any] = []

    def value_of(field: Any) -> Any:
        return values[field[0]] if isinstance(field, list) else field

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        table = json.loads(archive.read(_TABLE))
        if table["format"] != FORMAT:
            raise Error(f"This model is stored in format {table['format']}, and this runtime reads format {FORMAT}.")
        for tag, *fields in table["rows"]:
            values.append(archive.read(*fields) if tag == "bytes" else _built(tag, *map(value_of, fields)))
    return value_of(table["root"])


class _Writer:
    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self.files: dict[bytes, str] = {}
        self._numbers: dict[int, tuple[Any, int]] = {}  # it holds each value, so that no id is used twice

    def field(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._numbers:
            # Arguments go first, since a graph of nodes is too deep to recurse into.
            for item in ordered([value], lambda n: id(n) in self._numbers) if isinstance(value, Node) else [value]:
                tag, *parts = self._row(item)
                self.rows.append([tag, *map(self.field, parts)])
                self._numbers[id(item)] = item, len(self.rows) - 1
        return [self._numbers[id(value)][1]]

    def _row(self, value: Any) -> tuple[Any, ...]:
        kind = tuple if isinstance(value, torch.Size) else type(value)
        if kind is Node:
            return "node", value.op, value.data, value.kind, value.level, *value.args
        if kind in _COLLECTIONS.values():
            return kind.__name__, *value
        if kind is dict:
            return "dict", *(part for item in value.items() for part in item)
        if kind is bytes:
            return "bytes", self.files.setdefault(value, f"{len(self.files)}.bin")
        if kind is np.ndarray and not value.dtype.hasobject:
            return "array", value.dtype.str, value.shape, value.tobytes()
        if isinstance(value, torch.Tensor):
            held = value.detach().cpu()
            held = held.double() if held.is_floating_point() else held  # NumPy has no bfloat16
            return "tensor", str(value.dtype).removeprefix("torch."), held.numpy()
        if isinstance(value, distributions.KINDS):
            return "distribution", *distributions.described(value)
        if kind.__module__.startswith(f"{_PACKAGE}."):
            name = f"{kind.__module__.removeprefix(_PACKAGE)}:{kind.__name__}"
            if isinstance(value, enum.Enum):
                return "record", name, {"value": value.value}
            if isinstance(value, tuple):
                return "record", name, value._asdict()  # type: ignore[attr-defined]
            if dataclasses.is_dataclass(value):
                return "record", name, {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        raise TypeError(f"A {kind.__name__} is not plain data, so it cannot be stored.")


def _built(tag: str, *fields: Any) -> Any:
    match tag, fields:
        case "node", (op, data, kind, level, *args):
            return make(op, tuple(args), data, kind, level)
        case "dict", _:
            return dict(zip(fields[::2], fields[1::2], strict=True))
        case "array", (dtype, shape, content):
            return np.frombuffer(content, dtype).reshape(shape).copy()
        case "tensor", (dtype, array):
            return torch.from_numpy(array).to(getattr(torch, dtype))
        case "distribution", (name, arguments):
            return distributions.rebuilt(name, arguments)
        case "record", (name, attributes):
            module, kind = name.split(":")
            return getattr(importlib.import_module(_PACKAGE + module), kind)(**attributes)
    return _COLLECTIONS[tag](fields)

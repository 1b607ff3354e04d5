"""Writes src/trace/schema.ts from the Python structs, so that both sides share one description of a trace."""

from __future__ import annotations

import enum
import json
import types
import typing
from pathlib import Path
from typing import Any

import msgspec

from zeroscope.report.viewer_payload import ViewerPayload
from zeroscope.trace import catalog, document, limits
from zeroscope.trace.events import Kind

TARGET = Path(__file__).parent / "src" / "trace" / "schema.ts"
_TABLES = {
    catalog.FrameId: "frames",
    catalog.StackId: "stacks",
    catalog.ModelId: "models",
    catalog.ModuleId: "modules",
    catalog.ParameterId: "parameters",
    catalog.GroupId: "groups",
}
_SCALARS = {int: ("number", "int"), float: ("number", "float"), str: ("string", "str"), bool: ("boolean", "bool")}
_FIELD_TYPES = """\
export type FieldType =
  | "int"
  | "float"
  | "str"
  | "bool"
  | { id: string }
  | { list: FieldType }
  | { map: FieldType }
  | { optional: FieldType }
  | { record: string }
  | { tagged: string[] };

/** For each field its type, then its default if it has one. */
export type Fields = Record<string, [FieldType] | [FieldType, unknown]>;"""


class _SchemaBuilder:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.records: dict[str, dict[str, list[Any]]] = {}

    def describe(self, hint: Any) -> tuple[str, Any]:
        """A type as TypeScript spells it, and as a `FieldType` for the viewer to validate against."""
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if hint in _TABLES:
            return "number", {"id": _TABLES[hint]}
        hint = getattr(hint, "__supertype__", hint)
        if hint in _SCALARS:
            return _SCALARS[hint]
        if origin in (types.UnionType, typing.Union):
            return self._union(arguments)
        if origin is dict:
            text, shape = self.describe(arguments[1])
            return f"ReadonlyMap<string, {text}>", {"map": shape}
        if origin in (list, tuple):
            if len(set(arguments) - {...}) != 1:
                raise TypeError(f"the viewer cannot check {hint}, whose members differ in type")
            text, shape = self.describe(arguments[0])
            return f"{text}[]", {"list": shape}
        if issubclass(hint, enum.StrEnum):
            members = " | ".join(json.dumps(member.value) for member in hint)
            self.declarations[hint.__name__] = f"export type {hint.__name__} = {members};"
            return hint.__name__, "str"
        return self._record(hint)

    def _union(self, members: tuple[Any, ...]) -> tuple[str, Any]:
        described = [self.describe(member) for member in members if member is not types.NoneType]
        if types.NoneType in members:
            ((text, shape),) = described
            return f"{text} | null", {"optional": shape}
        names = [text for text, _ in described]
        self.declarations["Detail"] = "export type Detail =\n" + "\n".join(f"  | {name}" for name in names) + ";"
        return "Detail", {"tagged": names}

    def _record(self, record: type[msgspec.Struct]) -> tuple[str, Any]:
        name = record.__name__
        if name not in self.records:
            fields = self.records[name] = {}
            lines = [f'  type: "{name}";'] if record.__struct_config__.tag else []
            for field in msgspec.structs.fields(record):
                text, shape = self.describe(field.type)
                lines.append(f"  {field.name}: {text};")
                default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
                fields[field.name] = [shape] if field.required else [shape, msgspec.to_builtins(default)]
            self.declarations[name] = "\n".join([f"export interface {name} {{", *lines, "}"])
        return name, {"record": name}


def generate() -> str:
    builder = _SchemaBuilder()
    builder.describe(document.Document)
    builder.describe(ViewerPayload)
    constants = {
        "FORMAT": document.FORMAT,
        "VERSION": document.VERSION,
        "Kind": {kind.name: kind.value for kind in Kind},
        "LIMITS": {name: getattr(limits, name) for name in ("TEXT_BYTES", "VALUES", "NESTING", "EVENTS", "RANKS")},
    }
    records = "".join(f"  {name}: {json.dumps(fields)},\n" for name, fields in builder.records.items())
    parts = [
        "// Written by `python labextension/schema.py` from the structs in zeroscope/trace. Do not edit.",
        *(f"export const {name} = {json.dumps(value)} as const;" for name, value in constants.items()),
        *builder.declarations.values(),
        _FIELD_TYPES,
        f"export const RECORDS: Record<string, Fields> = {{\n{records}}};",
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    TARGET.write_text(generate())

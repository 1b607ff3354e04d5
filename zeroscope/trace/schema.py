"""The trace file's JSON Schema, made from the types. `python -m zeroscope.trace.schema` prints it."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from zeroscope.trace.document import FORMAT, VERSION, Document


def schema() -> dict[str, Any]:
    made = msgspec.json.schema(Document)
    made["$defs"]["Document"]["properties"] |= {"format": {"const": FORMAT}, "version": {"const": VERSION}}
    title = f"zeroscope trace, format version {VERSION}"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title, **made}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))

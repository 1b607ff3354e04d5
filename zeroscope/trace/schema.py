"""The trace file's JSON Schema, made from the types. `python -m zeroscope.trace.schema` prints it."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from zeroscope.trace.catalog import OpenEnum
from zeroscope.trace.document import FORMAT, VERSION, Document


def schema() -> dict[str, Any]:
    made = msgspec.json.schema(Document)
    made["$defs"]["Document"]["properties"] |= {
        "format": {"const": FORMAT},
        "version": {"enum": list(range(1, VERSION + 1))},
    }
    for kind in OpenEnum.__subclasses__():
        known = made["$defs"].pop(kind.__name__)["enum"]
        for record in made["$defs"].values():
            for field in record.get("properties", {}).values():
                if field.get("$ref") == f"#/$defs/{kind.__name__}":
                    del field["$ref"]
                    field.update(type="string", examples=known)
    title = f"zeroscope trace, format version {VERSION}"
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": title, **made}


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))

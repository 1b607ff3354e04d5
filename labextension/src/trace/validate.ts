// Checks untrusted JSON against the generated description, and fills in the defaults that the file leaves out.
import { damaged } from "./errors";
import { type FieldType, RECORDS } from "./schema";

export type Json = Record<string, unknown>;

export function isObject(value: unknown): value is Json {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

const JS_TYPES = { int: "number", float: "number", str: "string", bool: "boolean" };

/** `tables` is the object whose arrays the ids point into. */
function checkValue(expected: FieldType, value: unknown, where: string, tables: Json, inList = false): unknown {
  if (typeof expected === "string") {
    // JSON has no NaN or infinity, so a float that was one is stored as null.
    if (expected === "float" && value === null) return Number.NaN;
    if (typeof value === JS_TYPES[expected] && (expected !== "int" || Number.isInteger(value))) return value;
  } else if ("id" in expected) {
    const table = tables[expected.id];
    const lowest = inList || expected.id === "models" ? 0 : -1;
    const id = checkValue("int", value, where, tables) as number;
    if (Array.isArray(table) && id >= lowest && id < table.length) return id;
    throw damaged(`${where} refers to something that does not exist`);
  } else if ("optional" in expected) {
    return value === null ? null : checkValue(expected.optional, value, where, tables);
  } else if ("list" in expected) {
    if (Array.isArray(value)) return value.map((one) => checkValue(expected.list, one, where, tables, true));
  } else if (isObject(value)) {
    if ("map" in expected) {
      return new Map(Object.entries(value).map(([key, one]) => [key, checkValue(expected.map, one, where, tables)]));
    }
    if ("record" in expected) return checkRecord(expected.record, value, tables);
    // A type from a later release has no description here, and no code of ours looks inside it.
    if (typeof value.type === "string")
      return expected.tagged.includes(value.type) ? checkRecord(value.type, value, tables) : value;
  }
  throw damaged(`${where} has the wrong type`);
}

function checkRecord(name: string, value: Json, tables: Json): Json {
  const fields = RECORDS[name];
  for (const key in fields) {
    const field = fields[key];
    if (value[key] !== undefined) value[key] = checkValue(field[0], value[key], `${name}.${key}`, tables);
    else if (field.length === 2) value[key] = field[1];
    else throw damaged(`${name}.${key} is missing`);
  }
  return value;
}

/** Completes `value` in place. Fields that this release does not know are kept, for the sentences that use them. */
export function validate<T>(record: string, value: unknown): T {
  if (!isObject(value)) throw damaged(`${record} has the wrong type`);
  return checkRecord(record, value, value) as T;
}

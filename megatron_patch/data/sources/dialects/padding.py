"""Undoes what a table does to tools' schemas, arguments and results.

JSON text is taken as it is. A table's struct has the keys of all its rows, and one type for each key. So its nulls are
dropped, and its whole floats become integers again unless the schema asks for a `number`. Its keys come in the
column's order: only JSON text or a JSON column keeps each row's own. A JSON file that was written from a table has the
padding too, which shows where a tool's property is null.
"""

from typing import Any

from megatron_patch.data.sources.fields import as_list
from megatron_patch.data.sources.row import RowError, Struct, Timestamp

_AS_JSON_TEXT = "Store it as JSON text, or in a JSON column."


def unpadded(value: Any, schema: Any = None, in_struct: bool = False) -> Any:
    """`schema` describes the value. In a schema itself, the bounds and the default go by the `type` beside them."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, Struct):
        described = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        filled = {key: each for key, each in value.items() if each is not None}
        beside = {"type": value.get("type")}
        return {key: unpadded(each, described.get(key, beside), True) for key, each in filled.items()}
    if isinstance(value, list):
        return [unpadded(each, schema.get("items", schema), in_struct) for each in value]
    if isinstance(value, Timestamp):
        raise RowError("bad tool data", f"the table has turned a text into the timestamp {value}. {_AS_JSON_TEXT}")
    is_widened = in_struct and type(value) is float and value.is_integer()  # JSON text gives a subclass
    may_be_float = any(name in ("number", "float") for name in as_list(schema.get("type")))
    return int(value) if is_widened and not may_be_float else value


def as_in_table(value: Any, tools: Any) -> Any:
    """With structs for its objects, if the row's `tools` show that it comes from a table."""
    return _as_structs(value) if isinstance(value, dict | list) and _has_null_property(tools) else value


def _has_null_property(value: Any) -> bool:
    """No schema may have one."""
    if not isinstance(value, dict):
        return isinstance(value, list) and any(map(_has_null_property, value))
    properties = value.get("properties") if value.get("type") == "object" else None
    return (isinstance(properties, dict) and None in properties.values()) or _has_null_property(list(value.values()))


def _as_structs(value: Any) -> Any:
    if isinstance(value, dict):
        return Struct({key: _as_structs(each) for key, each in value.items()})
    if isinstance(value, list):
        return list(map(_as_structs, value))
    return float(value) if isinstance(value, float) else value

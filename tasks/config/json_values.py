"""Converts what a user gave, before it is validated, to the values that a record can store."""

from typing import Any

from pydantic_core import to_jsonable_python


def json_values(given: Any) -> Any:
    """From Python, a config may have tuples and NumPy's numbers. Infinity stays a number."""
    return to_jsonable_python(
        given, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else repr(value)
    )

"""JSON that any parser takes, whatever numbers it holds."""

import json
import re
from typing import Any

_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|Infinity|NaN')


def json_text(value: Any, *, indent: int | None = None, nan: str = "null") -> str:
    """JSON has no word for infinity, but `1e999` is a number that parsers round to it."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        words = {"Infinity": "1e999", "NaN": nan}
        text = json.dumps(value, indent=indent)
        return _STRING_OR_CONSTANT.sub(lambda found: words.get(found[0], found[0]), text)

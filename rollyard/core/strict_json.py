"""JSON that a strict parser takes, whatever numbers it holds.

Prefect uses this as a `jsonlib`, so the results that it has stored name this module.
"""

import json
import re
from typing import Any

_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|Infinity|NaN')
loads = json.loads


def dumps(value: Any, *, nan: str = "null", **options: Any) -> str:
    """Write infinity as `1e999`, a number that parsers round to it, and NaN as `nan`."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        words = {"Infinity": "1e999", "NaN": nan}
        text = json.dumps(value, **options)
        return _STRING_OR_CONSTANT.sub(lambda found: words.get(found[0], found[0]), text)

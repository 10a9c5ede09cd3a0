"""The base of the results that the Python API returns, and that `--json` prints."""

from pydantic import BaseModel, ConfigDict


class Summary(BaseModel):
    """A result for the user. Pydantic's default would write an infinite value as null."""

    model_config = ConfigDict(
        frozen=True, use_attribute_docstrings=True, ser_json_inf_nan="strings"
    )

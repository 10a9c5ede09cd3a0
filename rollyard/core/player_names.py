"""Tells from a player's name whether it is a controller, an ONNX file or a snapshot's REF."""

import re

CALLABLE = r"[^\W\d][\w.]*:[^\W\d][\w.]*"
REF_PREFIX = "model:"
RANDOM = "random"
"""The fixed player that takes any allowed action."""


def names_a_model(ref: str) -> bool:
    return ref.lower().startswith(REF_PREFIX)


def names_a_callable(ref: str) -> bool:
    return bool(re.fullmatch(CALLABLE, ref)) and not names_a_model(ref)


def names_an_onnx_file(ref: str) -> bool:
    return ref.lower().endswith(".onnx") and not names_a_model(ref)


def names_an_external_player(ref: str) -> bool:
    """Whether it is a controller or an ONNX file, and so no snapshot's REF."""
    return names_a_callable(ref) or names_an_onnx_file(ref)

"""Importing RLlib without what it would load, and say, to no purpose."""

import functools
import importlib
import logging
import os
import sys
import warnings


@functools.cache
def import_rllib() -> None:
    """TensorFlow would cost each of its processes seconds."""
    os.environ.setdefault("RLLIB_TEST_NO_TF_IMPORT", "1")
    # dm_control chooses its renderer as it is imported, which is for its environments to do.
    is_withheld = sys.modules.setdefault("dm_control", None) is None  # type: ignore[arg-type]
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("ray.rllib")
    finally:
        logging.disable(logging.NOTSET)
        if is_withheld:
            del sys.modules["dm_control"]
    for name in ("ray.rllib", "ray._common.deprecation"):
        logging.getLogger(name).setLevel(logging.ERROR)

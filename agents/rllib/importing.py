"""Importing RLlib without what it would load, and say, to no purpose."""

import functools
import importlib
import logging
import os
import warnings


@functools.cache
def import_rllib() -> None:
    """TensorFlow would cost each of its processes seconds."""
    os.environ.setdefault("RLLIB_TEST_NO_TF_IMPORT", "1")
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            importlib.import_module("ray.rllib")
    finally:
        logging.disable(logging.NOTSET)
    for name in ("ray.rllib", "ray._common.deprecation"):
        logging.getLogger(name).setLevel(logging.ERROR)

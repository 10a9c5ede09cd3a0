"""Importing what only the azureml extra installs."""

import contextlib
from collections.abc import Iterator

from rollyard.core.errors import InputError


@contextlib.contextmanager
def needing_the_extra(who: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(
            f"{who} needs the azureml extra: pip install '.[azureml]' in Rollyard's folder. "
            f"({error})"
        ) from None

"""Resolves the parameters of a deployed flow on its pool: configs, `store`, `code` and `ref`."""

import contextlib
import io
import os
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import Field, StringConstraints

from rollyard.core.errors import InputError, suggest
from rollyard.core.player_names import names_a_model, names_an_external_player
from rollyard.infra.stores import Store, open_store
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.config.yaml_parser import parse_yaml
from rollyard.tasks.dependencies import bundles
from rollyard.tasks.evaluation.standalone import StandaloneEvaluator, open_evaluator
from rollyard.tasks.records.commits import sha256
from rollyard.tasks.records.model_registry import find_version
from rollyard.tasks.runs.lookup import RunIndex

DEPLOYED_CODE = "_code"
Keys: TypeAlias = (
    Annotated[str, Field(title="YAML")] | Annotated[dict[str, Any], Field(title="JSON object")]
)
"""Part of a config. Only text keeps the order of its keys on every server: see `key_order.py`."""
Line: TypeAlias = Annotated[str, StringConstraints(strip_whitespace=True)]
"""One line of text. In the form, Enter adds a newline to any field."""


def parse_keys(given: Keys | bytes, name: str) -> dict[str, Any]:
    keys = parse_yaml(given, name) if isinstance(given, str | bytes) else given
    if not isinstance(keys, dict | None):
        raise InputError(f"{name} must hold keys and values, each as `key: value`.")
    return keys or {}


def lasting_store(uri: str) -> Store:
    """Opens the store, unless it is in the job's throwaway directory or on an unmounted volume."""
    uri = uri or os.environ.get("ROLLYARD_STORE", "")
    if not uri:
        raise InputError("No store is named. Give `store`, or set ROLLYARD_STORE for the worker.")
    store = open_store(uri)
    is_there = uri.startswith(("/", "~", "file:")) and Path(store.uri).is_dir()
    if store.is_directory and not is_there:
        raise InputError(
            f"The store {uri} cannot be seen from this pool. It must be on S3, or be the "
            "absolute path of a directory that exists here."
        )
    return replace(store, patience=30)


def deployed_bundle(store: Store, code: str) -> bytes | None:
    """Returns the user's code as `rollyard deploy` has sent it, or None if none is named."""
    if not code:
        return None
    bundle = (store / DEPLOYED_CODE).read(f"{code}.zip")
    if bundle is None or sha256(bundle) != code:
        raise InputError(
            f"code: {store.uri} has no folder with this checksum. Run `rollyard deploy` with this "
            "store, or clear the parameter."
        )
    return bundle


def config_files(bundle: bytes) -> list[str]:
    """Lists the YAML files in a bundle that set a key of a run's config."""
    keys, found = {*RunConfig.model_fields, "sweep", "search"}, []
    for name in bundles.names(bundle):
        with contextlib.suppress(InputError):
            content = _read_yaml(bundle, name) if name.endswith((".yaml", ".yml")) else {}
            if keys.intersection(str(key).partition(".")[0] for key in content):
                found.append(name)
    return found


def deployed_config(name: str, store: Store, code: str) -> dict[str, Any]:
    """Returns the keys of a config file that was deployed with the code."""
    if not name:
        return {}
    if not (bundle := deployed_bundle(store, code)):
        raise InputError(f"config: no code is deployed. Run `rollyard deploy` beside {name}.")
    if name not in bundles.names(bundle):
        hint = suggest(name, config_files(bundle))
        raise InputError(f"config: the deployed code has no file {name}. {hint}".strip())
    return _read_yaml(bundle, name)


def _read_yaml(bundle: bytes, name: str) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(bundle)) as archive:
        return parse_keys(archive.read(name), name)


@contextlib.contextmanager
def open_ref(
    ref: str,
    store: Store,
    overrides: Sequence[str],
    seed: int | None,
    code: str,
    trust: bool,
    imports: Sequence[str],
) -> Iterator[StandaloneEvaluator]:
    """Opens a snapshot for evaluation, with its run's code or else with the deployed code."""
    own = None
    if names_a_model(ref):
        model, version = find_version(ref, store)
        ref, own = model.ref(version), model.bundle(version)
    elif "/" not in ref and not names_an_external_player(ref):
        own = bundles.bundle_of(RunIndex(store).get(ref.partition("@")[0]))
    with (
        bundles.working_in(own or deployed_bundle(store, code)),
        open_evaluator(ref, store, overrides, seed, trust, imports) as opened,
    ):
        yield opened

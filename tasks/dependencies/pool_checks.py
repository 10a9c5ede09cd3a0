"""Checks at both ends of sending a run to a pool: that all it needs is sent, and has arrived."""

import logging
import os
from pathlib import Path

from rollyard.core.errors import InputError
from rollyard.core.player_names import names_a_callable
from rollyard.envs.fingerprint import require_importable
from rollyard.envs.input_paths import is_outside
from rollyard.envs.portable.source_files import import_paths, sources_of
from rollyard.infra.stores import Store
from rollyard.tasks.config.run_config import RunConfig
from rollyard.tasks.dependencies import bundles, input_files, provenance
from rollyard.tasks.dependencies.secret_files import FileFilter, remedy
from rollyard.tasks.records.manifests import RunManifest
from rollyard.tasks.runs.run import Run

logger = logging.getLogger(__name__)


def bundle_for(config: RunConfig, code: dict[str, str], store: Store) -> bytes | None:
    """Pack the working directory if the environment needs it. Refuse what would not arrive."""
    by_key = {"env.id": code} | provenance.plugged_in_code(config)
    for key, files in by_key.items():
        require_importable(files, key, "a pool")
    for python in filter(None, [config.env.python, config.evaluation_env.python]):
        if "/" in python and not python.startswith(("/", "~", "${")):
            raise InputError(
                f"env.python: {python} is relative, and jobs work in a copy of this folder. Give "
                "an absolute path that the pools have too, or ${env:NAME}."
            )
    names = [name for files in by_key.values() for name in files]
    modules = [Path(root, name) for root in import_paths() for name in names]
    texts = input_files.named_paths(config)
    above = [text for text in texts if text.startswith("..") and is_outside(text)]
    if withheld := input_files.read_sendable(input_files.checksums(above))[1]:
        text, reason = min(withheld.items())
        raise _unsent(text, reason)
    arguments = [
        Path(text) for text in [*texts, *input_files.named_inputs(config)] if not is_outside(text)
    ]
    arguments += map(Path, filter(None, [config.prefill.episodes, config.prefill.policy]))
    if names_a_callable(player := config.prefill.policy or ""):
        controller = sources_of([player.partition(":")[0]]).files
        modules += [Path(root, name) for root in import_paths() for name in controller]
    needed = [path for path in modules + arguments if path.exists() and not path.is_absolute()]
    if not needed:
        return None
    bundle = bundles.pack(store)
    sent = set(bundles.names(bundle))
    for path in needed:
        # An empty file is no input, and the environment may well be about to write it.
        if path.is_file() and path.stat().st_size and os.path.normpath(path) not in sent:
            raise _unsent(str(path), "it is ignored, or lies outside the working directory")
        if path.is_dir() and not any(Path(name).is_relative_to(path) for name in sent):
            logger.warning("The folder %s is empty or ignored, and will not reach the pools.", path)
    return bundle


def _unsent(path: str, otherwise: str) -> InputError:
    reason = FileFilter().why_withheld(path)
    advice = "Name it by an absolute path that the pools have too."
    if reason and "password" in reason:
        advice = "Take that out of the file, and pass it in env.kwargs as ${env:NAME}."
    return InputError(
        f"The environment needs {path}, which would not reach the pools: {reason or otherwise}. "
        f"{advice} {remedy(path) if reason else ''}".rstrip()
    )


def require_in_sight(folder: Store, key: str = RunManifest.filename) -> None:
    """Raise InputError if this pool cannot read the store."""
    if folder.read(key) is None:
        raise InputError(
            f"{folder.uri} cannot be seen from this pool. Mount a directory store at the same "
            "path; for S3, give the pool the same endpoint."
        )


def require_release(wanted: str | None) -> None:
    """Raise InputError if this pool has another release of Rollyard than the parent."""
    if wanted != provenance.release():
        raise InputError(
            f"This pool has Rollyard {provenance.release()}, but the run was started with "
            f"{wanted}. Install the same on both, or build the image again."
        )


def require_same_environment(run: Run, prefills: bool) -> list[str]:
    """Refuse code or inputs that were not sent, such as a mounted file, and that differ here.

    Between the first episode and the first checkpoint, a file may also differ because the
    environment writes it. Such files are returned, as reasons why the run may not be exact.
    """
    state, found = run.state, input_files.current_inputs(run)
    names = provenance.differing(state.code | state.inputs, provenance.env_code(run.config) | found)
    is_first = prefills and not (run.folder / "prefill").names()
    doubtful = [] if state.checkpoints or is_first else [name for name in names if found.get(name)]
    if refused := [name for name in names if name not in doubtful]:
        raise InputError(
            f"These are missing on this pool, or are not as where the run was started: "
            f"{', '.join(refused)}. Update them there, or move them into the working directory."
        )
    return [f"a pool found {name} other than it was where the run started" for name in doubtful]

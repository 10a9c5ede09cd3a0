"""A snapshot on its way into the registry."""

from dataclasses import dataclass, replace
from typing import Any

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import names_a_callable
from rollyard.tasks.dependencies import bundles, input_files, shipping
from rollyard.tasks.dependencies.secret_files import why_content_is_credential
from rollyard.tasks.evaluation.rllib_checkpoint import rllibs_folder
from rollyard.tasks.evaluation.standalone import Playable, find_playable
from rollyard.tasks.records.manifests import WEIGHTS, Prefill, Rollout, RunManifest, Snapshot
from rollyard.tasks.records.record import Stored, commit, find, read_file, sha256, write_files
from rollyard.tasks.records.registry import Card
from rollyard.tasks.registry import evidence
from rollyard.tasks.runs.run import Run


@dataclass(frozen=True)
class _Held(Stored[Snapshot]):
    contents: dict[str, bytes]

    def read(self, name: str) -> bytes:
        return self.contents[name]


@dataclass(frozen=True)
class Candidate:
    """All in memory, since retention may take the snapshot away while it is judged."""

    playable: Playable
    card: Card
    bundle: bytes | None
    inputs: dict[str, bytes]

    @property
    def weights_sha256(self) -> str:
        """What it is known by, however it was named."""
        return self.playable.snapshot.manifest.files[WEIGHTS].sha256

    def copy_into(self, model: Store) -> Stored[Snapshot]:
        """The folder is named for its content, so whoever else writes there writes the same."""
        snapshot = self.playable.snapshot
        folder = model / "versions" / snapshot.sha256[:16]
        files = write_files(folder, {name: snapshot.read(name) for name in snapshot.manifest.files})
        bundle = bundles.save(self.bundle, model, "code") if self.bundle else None
        commit(folder, self.card.but(bundle=bundle, inputs=input_files.store(self.inputs, model)))
        return commit(folder, snapshot.manifest.but(files=files))


def find_candidate(ref: str, store: Store, trust: bool) -> Candidate:
    if names_a_callable(ref):
        raise InputError(
            f"{ref} is code, which the registry does not take. To have a first version beat it, "
            f"promote a snapshot with gate.incumbent={ref}."
        )
    if rllibs_folder(ref):
        raise InputError(
            f"RLlib wrote {ref} as pickles, which the registry does not take. It can be compared. "
            "To promote such a policy, train it with agent.kind=rllib."
        )
    found = find_playable(ref, store, [], trust)
    snapshot = found.snapshot
    contents = {name: snapshot.read(name) for name in snapshot.manifest.files}
    held = _Held(snapshot.folder, snapshot.manifest, snapshot.sha256, contents)
    card, bundle = _provenance(snapshot)
    card = card.but(extremes=evidence.of_snapshot(snapshot, found.config, store))
    return Candidate(replace(found, snapshot=held), card, bundle, _inputs_of(snapshot))


def _provenance(snapshot: Stored[Snapshot]) -> tuple[Card, bytes | None]:
    """From the run or the other model that it lies in. One that was copied out has neither."""
    uri, home = snapshot.folder.uri, _home(snapshot)
    if home and (stored := find(snapshot.folder, Card)):
        card = stored.manifest
        return card, read_file(home, card.bundle) if card.bundle else None
    if not home or home.read(RunManifest.filename) is None:
        return Card(source=uri), None
    run = Run(snapshot.manifest.run, home)
    birth = run.manifest
    facts: dict[str, Any] = {"git": birth.git, "packages": birth.packages, "origin": birth.origin}
    if prefill := find(home / "prefill", Prefill):
        facts["baseline"] = prefill.manifest.baseline
    rollout = run.follow(run.state.rollout, Rollout).manifest if run.state.rollout else None
    if rollout and rollout.snapshot == snapshot.folder.name:
        facts["rollout"] = rollout.score
    return Card(source=uri, **facts), shipping.bundle_of(run)


def _inputs_of(snapshot: Stored[Snapshot]) -> dict[str, bytes]:
    """The copies that its run or model holds, in the versions that the snapshot was scored on."""
    if not (home := _home(snapshot)):
        return {}
    wanted, known = {}, snapshot.manifest.dependencies
    if card := find(snapshot.folder, Card):
        wanted = {path: file.sha256 for path, file in card.manifest.inputs.items()}
    elif home.read(RunManifest.filename) is not None:
        wanted = Run(snapshot.manifest.run, home).state.files | (known.checksums if known else {})
    copies = {
        path: home.read(input_files.key_of(path, checksum)) for path, checksum in wanted.items()
    }
    return {
        path: data
        for path, data in copies.items()
        # Before format 5, a password inside a file was stored with it.
        if data
        and sha256(data) == wanted[path]
        and (known or not why_content_is_credential(path, data))
    }


def _home(snapshot: Stored[Snapshot]) -> Store | None:
    shelf = snapshot.folder.parent
    return shelf.parent if shelf.name in ("snapshots", "versions") else None

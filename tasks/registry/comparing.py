"""Asking which of two policies is better, without changing any model."""

import secrets
from collections.abc import Sequence

from rollyard.core.errors import InputError
from rollyard.infra.stores import Store
from rollyard.tasks.config.gate import GateConfig, names_a_callable, names_a_model
from rollyard.tasks.evaluation.rllib_checkpoint import rllibs_folder
from rollyard.tasks.evaluation.standalone import Playable, find_playable, playable
from rollyard.tasks.records.record import Stored
from rollyard.tasks.records.registry import Comparison
from rollyard.tasks.registry.gate_episodes import GateEnv, play_match, save_comparison
from rollyard.tasks.runs.models import Model, find_version


def compare(
    refs: tuple[str, str], store: Store, gate: GateConfig, trust: bool, imports: Sequence[str] = ()
) -> Stored[Comparison]:
    """`refs` are the candidate and the incumbent. Either may be a `module:callable`."""
    if gate.incumbent:
        raise InputError("gate.incumbent is for promote. Give compare the callable as its second.")
    foreign = [ref for ref in refs if rllibs_folder(ref)]
    if imports and not foreign:
        raise InputError("--import is for a checkpoint that RLlib wrote, which neither of them is.")
    snapshots: dict[str, tuple[str, Playable]] = {}
    models: list[Model] = []
    for ref in refs:
        if names_a_model(ref):
            model, version = find_version(ref, store)
            snapshots[ref] = model.ref(version), playable(model.snapshot(version))
            models.append(model)
        elif not names_a_callable(ref):
            found = find_playable(ref, store, [], trust, imports if ref in foreign else ())
            snapshots[ref] = found.name, found
    if not snapshots:
        raise InputError("Callables name no environment, so one of the two must be a snapshot.")

    (_, first), (owner, last) = (list(snapshots.values())[end] for end in (0, -1))
    venue = GateEnv.of_model(models[-1]) if models else GateEnv.of(last, owner)
    venue = venue.hosting(first.config, first.spaces)
    candidate, incumbent = (
        venue.trained(*snapshots[ref], store) if ref in snapshots else venue.controller(ref)
        for ref in refs
    )
    store.probe()
    comparison = play_match(venue, candidate, incumbent, gate, secrets.randbits(64), store)
    return save_comparison(comparison, store)

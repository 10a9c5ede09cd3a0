"""A folder of numbered records, such as a log. A slot is written once, by whoever is first."""

from rollyard.infra.stores import Store


def slot_key(slot: int) -> str:
    return f"{slot:08d}.json"


def taken_slots(folder: Store) -> list[int]:
    """In ascending order."""
    stems = (name.removesuffix(".json") for name in folder.names() if name.endswith(".json"))
    return sorted(int(stem) for stem in stems if stem.isdecimal())

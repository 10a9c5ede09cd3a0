"""Checksums of the code of an agent from another package, and of the classes that one names."""

import json
import re

from rollyard.agents.config import AgentConfig
from rollyard.core.errors import InputError
from rollyard.envs.portable.checksums import checksum
from rollyard.envs.portable.sources import sources_of

_CLASS = re.compile(r'"(\w+(?:\.\w+)*):\w+"')
_first_seen: dict[str, str] = {}


def agent_code(agent: AgentConfig) -> dict[str, str]:
    """By file. Raises InputError if this process may have loaded one before it was edited."""
    named = [type(agent).__module__, *_CLASS.findall(json.dumps(agent.model_dump(mode="json")))]
    found = {}
    for name, path in sources_of(named).files.items():
        found[name] = checksum(path)
        if _first_seen.setdefault(str(path), found[name]) != found[name]:
            raise InputError(f"The agent's {name} was edited after it was loaded. Restart Python.")
    return dict(sorted(found.items()))

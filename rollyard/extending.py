"""What an agent in another package may import. docs/guides/extending.md lists what is public."""

from rollyard.agents.config import AgentConfig
from rollyard.agents.nn.features import Features
from rollyard.agents.nn.sampling import allowed_options, head_shape

__all__ = ["AgentConfig", "Features", "allowed_options", "head_shape"]

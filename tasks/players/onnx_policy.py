"""An ONNX model as a policy: one that Rollyard has exported, or one from another library."""

import json
from typing import Any

import numpy as np
import onnx

from rollyard.agents.nn.onnx.contract import METADATA, NEXT_STATE, STATE, per_decision_inputs
from rollyard.agents.nn.onnx.sessions import open_session
from rollyard.core.errors import InputError, RollyardError
from rollyard.core.protocols import Array, Arrays
from rollyard.envs.agents import AGENT
from rollyard.envs.spaces import Spaces

_SAMPLING = ("Random", "Multinomial", "Bernoulli")


class OnnxPolicy:
    """Feeds the model observations, and takes its output as the environment's action.

    Inputs and outputs are matched by the names of the leaves. A lone input may have any name, and
    if no output is named as the action, the first one is taken. Where the environment already
    stacks frames or repeats actions, a model that would do so itself is kept from doing it again.
    """

    def __init__(self, name: str, model: bytes, spaces: Spaces, action_repeat: int) -> None:
        self._name, self._spaces, self._action_repeat = name, spaces, action_repeat
        self._session = self._call(open_session, model)
        graph, metadata = _graph_and_metadata(model)
        if any(node.op_type.startswith(_SAMPLING) for node in graph.node):
            raise InputError(
                f"{name} samples its actions from a generator that cannot be seeded. Export the "
                "deterministic policy."
            )
        fed = {port.name for port in self._session.get_inputs()}
        self._types = {x.name: x.type.tensor_type for x in graph.input if x.name in fed}
        self._states = [port for port in self._types if port.startswith(STATE)]
        ports = [port for port in self._types if port not in self._states]
        self._agent_id = self._id_among(metadata.get("agents", []))
        self._inputs = self._leaves_of([port for port in ports if port not in self._agent_id])
        outputs = [port.name for port in graph.output]
        self._actions = [leaf.name for leaf in spaces.action_leaves]
        if missing := [leaf for leaf in self._actions if leaf not in outputs]:
            if len(self._actions) > 1:
                raise InputError(f"{name} has no output {missing[0]}, only {', '.join(outputs)}.")
            self._actions = outputs[:1]

    def initial_state(self, batch: int) -> Arrays:
        shapes = {port: self._types[port].shape.dim[1:] for port in self._states}
        return {
            port: np.zeros([batch, *(axis.dim_value for axis in shape)], self._dtype(port))
            for port, shape in shapes.items()
        }

    def act(
        self, observation: Arrays, state: Arrays, rng: np.random.Generator, deterministic: bool
    ) -> tuple[Array, Arrays]:
        given = {port: observation[leaf] for port, leaf in self._inputs.items()}
        count = len(next(iter(observation.values())))
        given |= {port: np.full(count, index) for port, index in self._agent_id.items()}
        given = {port: x.astype(self._dtype(port)) for port, x in given.items()} | state
        given = per_decision_inputs(given, self._action_repeat > 1)
        wanted = [*self._actions, *(NEXT_STATE + port.removeprefix(STATE) for port in self._states)]
        rows = [  # many exports have a fixed batch of one
            self._call(self._session.run, wanted, {k: x[row : row + 1] for k, x in given.items()})
            for row in range(count)
        ]
        outputs = [
            np.concatenate([*map(np.atleast_1d, column)]) for column in zip(*rows, strict=True)
        ]
        following = dict(zip(self._states, outputs[len(self._actions) :], strict=True))
        return self._in_agent_units(outputs), following

    def _in_agent_units(self, outputs: list[Array]) -> Array:
        spaces = self._spaces
        try:
            pairs = zip(spaces.action_leaves, outputs, strict=False)
            leaves = {leaf.name: leaf.checked(output) for leaf, output in pairs}
        except RollyardError as error:
            raise InputError(f"The output of {self._name} is not an action: {error}.") from None
        return spaces.actions.from_env(spaces.join_actions(leaves), np.float64)

    def _id_among(self, agents: list[str]) -> dict[str, int]:
        """The input that tells an export of several agents which one it is playing."""
        if not (agents and self._spaces.shared_by):
            return {}
        if (agent := self._spaces.shared_by[0]) not in agents:
            raise InputError(f"{self._name} was trained for {', '.join(agents)}, and not {agent}.")
        return {AGENT: agents.index(agent)} if AGENT in self._types else {}

    def _leaves_of(self, ports: list[str]) -> dict[str, str]:
        """Return the name of the leaf that each input is fed."""
        leaves, observed = self._spaces.leaves, self._spaces.observed
        names = {leaf.key: leaf.name for leaf in leaves} | {leaf.name: leaf.name for leaf in leaves}
        if len(ports) == len(observed) == 1:
            return {ports[0]: observed[0].name}
        if unknown := [port for port in ports if port not in names]:
            raise InputError(
                f"{self._name} has the input {unknown[0]}, but the environment gives only "
                f"{', '.join(leaf.name for leaf in leaves)}."
            )
        return {port: names[port] for port in ports}

    def _dtype(self, port: str) -> np.dtype[Any]:
        dtype: np.dtype[Any] = onnx.helper.tensor_dtype_to_np_dtype(self._types[port].elem_type)
        return dtype

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except RollyardError:
            raise
        except Exception as error:  # onnxruntime's errors have no base class of their own
            reason = " ".join(str(error).split())
            raise InputError(f"{self._name} cannot act in this environment: {reason}") from None


def _graph_and_metadata(model: bytes) -> tuple[onnx.GraphProto, dict[str, Any]]:
    """The metadata is Rollyard's own, and empty for another library's model."""
    parsed = onnx.load_from_string(model)
    properties = {entry.key: entry.value for entry in parsed.metadata_props}
    return parsed.graph, json.loads(properties.get(METADATA, "{}"))

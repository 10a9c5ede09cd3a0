"""Puts frame stacking and action repeat inside an exported model, which is then fed every frame."""

import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx
from gymnasium import spaces as gs

from rollyard.agents.nn.onnx.contract import FRAMES, FRAMES_LEFT, HAS_FRAMES, NEXT_STATE, STATE
from rollyard.agents.nn.onnx.subgraphs import shape_and_type
from rollyard.agents.nn.onnx.tracing import Symbol, Trace
from rollyard.envs.config import EnvConfig
from rollyard.envs.spaces import Spaces

_STACK = re.compile(r"gymnasium\.wrappers(\.stateful_observation)?:FrameStackObservation")


@dataclass(frozen=True)
class PerFrame:
    """What the model takes over from the environment's config."""

    spaces: Spaces
    action_repeat: int
    stack_wrapper: int | None
    """The place in `env.wrappers` of a frame stack that no other wrapper follows."""
    pads_with_zeros: bool

    @classmethod
    def of(cls, env: EnvConfig, spaces: Spaces) -> Self:
        removed = {name for names in spaces.removed_wrappers.values() for name in names}
        kept = [i for i, x in enumerate(env.wrappers) if x.id.rpartition(":")[2] not in removed]
        if kept and _STACK.fullmatch((last := env.wrappers[kept[-1]]).id):
            padding = last.kwargs.get("padding_type", "reset")
            is_known = padding == "reset" or (padding == "zero" and _holds_zeros(spaces))
            if is_known and spaces.observed[0].shape[0] > 1:
                return cls(spaces, env.action_repeat, kept[-1], padding == "zero")
        return cls(spaces, env.action_repeat, None, False)

    @property
    def stack_size(self) -> int:
        return 1 if self.stack_wrapper is None else self.spaces.observed[0].shape[0]

    def remaining(self, env: EnvConfig) -> EnvConfig:
        """The environment that the model is to be played in."""
        wrappers = tuple(x for index, x in enumerate(env.wrappers) if index != self.stack_wrapper)
        return env.model_copy(update={"wrappers": wrappers, "action_repeat": 1})

    def around(self, model: onnx.ModelProto) -> onnx.ModelProto:
        if self.stack_wrapper is None and self.action_repeat == 1:
            return model
        trace, outputs = Trace.without_inputs(self.spaces), dict[str, Any]()
        stacked = [] if self.stack_wrapper is None else [x.name for x in self.spaces.observed]
        inputs: dict[str, Any] = {}
        if stacked and not self.pads_with_zeros:
            has_frames = trace.input(STATE + HAS_FRAMES, (), np.int64)
            outputs[NEXT_STATE + HAS_FRAMES] = np.maximum(has_frames, 1)
        for port in model.graph.input:
            name, (shape, dtype) = port.name, shape_and_type(port)
            if name not in stacked:
                inputs[name] = trace.input(name, shape, dtype)
                continue
            frame = trace.input(name, shape[1:], dtype)[:, None]
            earlier = trace.input(STATE + FRAMES + name, (shape[0] - 1, *shape[1:]), dtype)
            if not self.pads_with_zeros:
                earlier = _where(has_frames > 0, earlier, frame)
            inputs[name] = stack = np.concatenate([earlier, frame], axis=1)
            outputs[NEXT_STATE + FRAMES + name] = stack.take(np.arange(1, shape[0]), axis=1)
        names = trace.builder.include(model, inputs)
        decided = {}
        for port in model.graph.output:
            shape, dtype = shape_and_type(port)
            decided[port.name] = Symbol(trace.builder, names[port.name], (1, *shape), dtype)
        return trace.model_of(self._repeated(trace, inputs, decided) | outputs)

    def _repeated(
        self, trace: Trace, inputs: dict[str, Any], decided: dict[str, Symbol]
    ) -> dict[str, Any]:
        """Between two decisions, the action and the policy's own state stay as they are."""
        if self.action_repeat == 1:
            return decided
        left: Any = trace.input(STATE + FRAMES_LEFT, (), np.int64)
        holds, outputs, held = left > 0, {}, {}
        for name, new in decided.items():
            if name.startswith(NEXT_STATE):
                outputs[name] = _where(holds, inputs[STATE + name.removeprefix(NEXT_STATE)], new)
            else:
                old = trace.input(f"{STATE}repeat.{name}", new.shape[1:], new.dtype)
                outputs[name] = held[f"{NEXT_STATE}repeat.{name}"] = _where(holds, old, new)
        return (
            outputs
            | held
            | {NEXT_STATE + FRAMES_LEFT: np.where(holds, left, self.action_repeat) - 1}
        )


def _where(rows: Any, yes: Any, no: Any) -> Any:
    """Choose whole rows. onnxruntime does that for only a few types."""
    dtype = yes.dtype
    if dtype not in (np.uint8, np.int32, np.float32):
        wide = np.float64 if dtype.kind == "f" else np.int64
        yes, no = yes.astype(wide), no.astype(wide)
    chosen: Any = np.where(rows.reshape([1] * len(yes.shape)), yes, no)
    return chosen.astype(dtype)


def _holds_zeros(spaces: Spaces) -> bool:
    """Where a space does not, Gymnasium pads with its nearest values."""
    return all(
        isinstance(leaf.space, gs.Box | gs.MultiDiscrete)
        and leaf.space.contains(np.zeros(leaf.shape, leaf.dtype))
        and not (leaf.categories and leaf.categories[0].any())
        for leaf in spaces.observed
    )

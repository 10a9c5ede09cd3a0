"""Play an exported model with only onnxruntime and Gymnasium, and print each episode's return.

python play_onnx.py policy.onnx SEED...
"""

import functools
import json
import operator
import pkgutil
import sys

import gymnasium as gym
import numpy as np
import onnxruntime


def make_env(described):
    name, kwargs, limit = described["id"], described["kwargs"], described["time_limit"]
    if ":" in name and name.rpartition(":")[2].isidentifier():  # module:callable
        env = pkgutil.resolve_name(name)(**kwargs)
        env = gym.wrappers.TimeLimit(env, limit) if limit else env
    else:
        env = gym.make(name, max_episode_steps=limit, **kwargs)
    for wrapper in described["wrappers"]:
        env = pkgutil.resolve_name(wrapper["id"])(env, **wrapper["kwargs"])
    return env


def without(env, removed):
    """The model normalises for itself, so it takes raw observations, and scores are raw too."""
    if not isinstance(env, gym.Wrapper):
        return env
    env.env = without(env.env, removed)
    for names in removed.values():  # innermost first
        if names[:1] == [type(env).__name__]:
            del names[0]
            return env.env
    return env


def mask_for(port, guide, env, info):
    """A flat mask from action_masks() or from info, with an entry for every option."""
    key = guide["spaces"]["action_mask"]
    key = key[".".join(map(str, port["path"]))] if port["path"] else key
    if key == "action_masks()":
        mask = env.get_wrapper_attr("action_masks")()
    else:
        mask = functools.reduce(operator.getitem, key.split(".")[1:], info)
    return flat_mask(functools.reduce(operator.getitem, port["path"], env.action_space), mask)


def flat_mask(space, mask):
    """The mask may be nested as the actions are, and may leave parts out."""
    is_flat = mask is not None and not isinstance(mask, dict) and np.isscalar(mask[0])
    if isinstance(space, gym.spaces.Dict) and not is_flat:
        return np.concatenate([flat_mask(part, (mask or {}).get(k)) for k, part in space.items()])
    if isinstance(space, gym.spaces.Tuple) and not is_flat:
        return np.concatenate(list(map(flat_mask, space, mask or [None] * len(space))))
    if isinstance(space, gym.spaces.Box):
        return np.zeros(0)
    flat = np.ones(gym.spaces.flatdim(space)) if mask is None else np.hstack(mask)
    if isinstance(space, gym.spaces.MultiBinary) and flat.size == gym.spaces.flatdim(space):
        return np.stack([np.ones(flat.size), flat], axis=1).ravel()  # a switch may always be off
    return flat


def action_in(space, outputs, name="action"):
    """The first action of the batch, in the space's Dicts and Tuples."""
    if isinstance(space, gym.spaces.Dict):
        return {key: action_in(part, outputs, f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(action_in(part, outputs, f"{name}.{i}") for i, part in enumerate(space))
    return outputs[name][0]


def play(session, guide, env, seed, task=None):
    observation, info = env.reset(seed=seed, options=None if task is None else {"task": task})
    inputs = {port["name"]: np.zeros([1, *port["shape"]], port["dtype"]) for port in guide["state"]}
    if guide["task"]:
        inputs["task"] = np.array([task], np.int64)
    wanted = [output.name for output in session.get_outputs()]
    total = 0.0
    for _ in range(guide["max_frames"]):
        for port in guide["observations"]:
            leaf = functools.reduce(operator.getitem, port["path"], observation)
            inputs[port["name"]] = np.asarray(leaf, port["dtype"]).reshape(1, *port["shape"])
        for port in guide.get("action_masks", []):
            inputs[port["name"]] = np.asarray(mask_for(port, guide, env, info), bool).reshape(1, -1)
        outputs = dict(zip(wanted, session.run(wanted, inputs), strict=True))
        inputs |= {port["name"]: outputs[port["next"]] for port in guide["state"]}
        action = action_in(env.action_space, outputs)
        observation, reward, terminated, truncated, info = env.step(action)
        total += float(reward)
        if terminated or truncated:
            break
    return total


if __name__ == "__main__":
    session = onnxruntime.InferenceSession(sys.argv[1])
    guide = json.loads(session.get_modelmeta().custom_metadata_map["rollyard"])
    env = without(make_env(guide["env"]), guide["spaces"].get("removed_wrappers", {}))
    tasks = guide["tasks"] or [None]
    for number, seed in enumerate(sys.argv[2:] or ["0"]):
        print(play(session, guide, env, int(seed), tasks[number % len(tasks)]))

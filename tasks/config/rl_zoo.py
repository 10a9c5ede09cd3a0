"""Hints for the keys and values of RL Zoo and Stable-Baselines3 that are written otherwise here."""

import re

_NETWORK = "Write agent.net_arch, agent.encoder, agent.activation and, for ppo, agent.log_std_init."
_NO_SDE = "There is no gSDE: remove the key. For ppo, agent.log_std_init sets the actions' noise."
_NO_NOISE = "No noise is added to a policy's own: remove the key. For sac, see agent.ent_coef."
_HINDSIGHT = "For HerReplayBuffer, write agent.her=true. It draws four future goals for a real one."
_KEYS = {
    "n_envs": "Write env.count.",
    "num_envs": "Write env.count.",
    "n_timesteps": "Write steps, at the top level.",
    "total_timesteps": "Write steps, at the top level.",
    "algo": "Write agent.kind.",
    "env_id": "Write env.id.",
    "env_kwargs": "Write env.kwargs.",
    "env_wrapper": "Write env.wrappers, each as module:callable. For Atari, see the atari preset.",
    "vec_env": "Write env.parallel: process for SubprocVecEnv.",
    "vec_env_wrapper": "Write env.wrappers, which wrap each environment.",
    "frame_stack": (
        "Add {id: gymnasium.wrappers:FrameStackObservation, kwargs: {stack_size: 4}} to "
        "env.wrappers."
    ),
    "monitor_kwargs": "List the info keys to report in env.metrics.",
    "normalize": "Write agent.normalize_observations and agent.normalize_rewards.",
    "norm_obs": "Write agent.normalize_observations.",
    "norm_reward": "Write agent.normalize_rewards.",
    "policy": (
        "The networks follow from the observation space: remove the key. For an LSTM policy, write "
        "agent.memory=gru."
    ),
    "lstm_hidden_size": "Write agent.memory=gru and agent.memory_size.",
    "callback": "Write train.hooks. To stop early, see stop.",
    "callbacks": "Write train.hooks. To stop early, see stop.",
    "policy_kwargs": _NETWORK,
    "features_extractor_class": "Write agent.encoder, a function that returns a Keras layer.",
    "activation_fn": "Write agent.activation.",
    "use_sde": _NO_SDE,
    "sde_sample_freq": _NO_SDE,
    "use_sde_at_warmup": _NO_SDE,
    "action_noise": _NO_NOISE,
    "noise_type": _NO_NOISE,
    "noise_std": _NO_NOISE,
    "replay_buffer_class": _HINDSIGHT,
    "replay_buffer_kwargs": _HINDSIGHT,
    "optimize_memory_usage": "The replay holds each observation only once: remove the key.",
    "eval_freq": "Write evaluate.every.",
    "eval_episodes": "Write evaluate.episodes.",
    "n_eval_episodes": "Write evaluate.episodes.",
    "save_freq": "Write snapshot.every. Checkpoints follow train.checkpoint_seconds.",
    "tensorboard_log": "Every run writes TensorBoard's files: remove the key.",
    "device": "A GPU is used if there is one: remove the key. On a pool, see train.resources.gpus.",
}
_SCHEDULED = ("learning_rate", "clip_range", "ent_coef")


def hint_for_key(key: str) -> str | None:
    if re.fullmatch(r"[\w/-]+-v\d+", key):
        return f"RL Zoo's files have a section for each environment. Write env.id: {key}."
    return _KEYS.get(key)


def hint_for_value(key: str, value: object) -> str | None:
    """For a number that is given as a linear schedule, such as `lin_3e-4`, or with a unit."""
    if key == "agent.train_freq" and isinstance(value, list):
        return "It always counts steps. For episodes, write the usual length of one."
    section, _, name = key.rpartition(".")
    if section != "agent" or not isinstance(value, str) or not value.startswith("lin_"):
        return None
    start = f"{key}={value.removeprefix('lin_')}"
    if name in _SCHEDULED:
        return f"For a linear schedule, write {start} and agent.final_{name}=0."
    return f"It has no schedule: write {start}."

"""PPO's loss, and one update: every epoch and minibatch in a single compiled call."""

import functools
from typing import Any

import keras
from keras import ops

from rollyard.agents import backend, distributions
from rollyard.agents.adam import Moments, adam, clip_by_norm
from rollyard.agents.backend import Tensor
from rollyard.agents.ppo.config import PPOConfig
from rollyard.agents.ppo.networks import ActorCritic

Batch = dict[str, Any]
"""`inputs`, `action` and, if it is discrete, `allowed`; for the loss also `old`. All `[row, ...]`."""

TERMS = ("value_loss", "policy_loss", "entropy", "approx_kl", "clip_fraction", "gradient_norm")
_KL = TERMS.index("approx_kl")


class Learner:
    def __init__(self, config: PPOConfig, network: ActorCritic) -> None:
        self._config = config
        self._network = network
        convolutional = bool(network.architecture.images)
        self.assess = backend.compiled(self._assess, convolutional=convolutional)
        self.update = backend.compiled(self._update, convolutional=convolutional)

    def _assess(self, parameters: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The actions' log-probability, the policy's entropy, and the value; each `[row]`."""
        architecture = self._network.architecture
        out = self._network(parameters, batch["inputs"])
        if architecture.gaussian:
            log_p, entropy = distributions.gaussian(out["action"], out["log_std"], batch["action"])
        else:
            logits = ops.reshape(out["action"], (-1, *architecture.action))
            action = ops.one_hot(batch["action"], architecture.action[1])
            log_p, entropy = distributions.categorical(logits, batch["allowed"], action)
        return log_p, entropy, ops.squeeze(out["value"], axis=1)

    def _loss(
        self, batch: Batch, schedule: dict[str, Tensor], parameters: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        config, clip = self._config, schedule["clip_range"]
        old_log_p, old_value, advantage = ops.unstack(batch["old"], axis=1)
        log_p, entropy, value = self._assess(parameters, batch)

        target = old_value + advantage
        if config.clip_range_vf is not None:
            value = old_value + ops.clip(
                value - old_value, -config.clip_range_vf, config.clip_range_vf
            )
        value_loss = ops.mean(ops.square(value - target))

        if config.normalize_advantage:
            advantage = (advantage - ops.mean(advantage)) / (ops.std(advantage) + 1e-8)
        log_ratio = log_p - old_log_p
        ratio = ops.exp(log_ratio)
        clipped = ops.clip(ratio, 1 - clip, 1 + clip)
        policy_loss = -ops.mean(ops.minimum(ratio * advantage, clipped * advantage))

        entropy = ops.mean(entropy)
        loss = policy_loss + config.vf_coef * value_loss - schedule["ent_coef"] * entropy
        approx_kl = ops.mean(ratio - 1 - log_ratio)
        clip_fraction = ops.mean(ops.cast(ops.abs(ratio - 1) > clip, "float32"))
        return loss, [value_loss, policy_loss, entropy, approx_kl, clip_fraction]

    def _update(
        self,
        parameters: Tensor,
        moments: Moments,
        batch: Batch,
        minibatches: Tensor,
        schedule: dict[str, Tensor],
    ) -> tuple[Tensor, Moments, Tensor, Tensor]:
        """One gradient step for each row of indices in `minibatches [step, batch_size]`.

        Returns the new parameters and moments, and the `TERMS` of the last step and on average.
        It ends early on the KL limit, and at a term that is not finite, so that it can be named.
        """
        config = self._config

        def within_kl(terms: Tensor) -> Tensor:
            return True if config.target_kl is None else terms[_KL] <= 1.5 * config.target_kl

        def goes_on(index: Tensor, _: Any, terms: Tensor, __: Tensor) -> Tensor:
            return (index < minibatches.shape[0]) & ops.isfinite(ops.sum(terms)) & within_kl(terms)

        def step(index: Tensor, old: tuple[Tensor, Moments], _: Tensor, total: Tensor) -> Any:
            rows = minibatches[index]
            minibatch = keras.tree.map_structure(lambda x: backend.take_rows(x, rows), batch)
            loss = functools.partial(self._loss, minibatch, schedule)
            gradient, measured = backend.gradient(loss, old[0])
            gradient, norm = clip_by_norm(gradient, config.max_grad_norm)
            terms = ops.stack([*measured, norm])
            new = adam(old[0], gradient, old[1], schedule["learning_rate"])
            if config.target_kl is not None:  # the step that passes the limit is not taken
                new = keras.tree.map_structure(
                    functools.partial(ops.where, within_kl(terms)), new, old
                )
            return index + 1, new, terms, total + terms

        zeros = ops.zeros(len(TERMS))
        start = (0, (parameters, moments), zeros, zeros)
        count, (parameters, moments), last, total = ops.while_loop(goes_on, step, start)
        return parameters, moments, last, total / ops.cast(count, "float32")

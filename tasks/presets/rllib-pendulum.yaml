# Swing a pendulum up with RLlib's SAC; needs the rllib extra
env: {id: Pendulum-v1, count: 2}
agent:
  kind: rllib
  algorithm: SAC
  settings:
    actor_lr: 1e-3
    critic_lr: 2e-3
    alpha_lr: 3e-3
    initial_alpha: 0.2
    gamma: 0.98
    tau: 0.02
    n_step: 3
    training_intensity: 64 # an update for every two steps
    train_batch_size_per_learner: 128
    num_steps_sampled_before_learning_starts: 1000
    replay_buffer_config: {capacity: 100_000}
    model_config:
      fcnet_hiddens: [64, 64]
      fcnet_activation: relu
      fusionnet_activation: relu # the default, tanh, saturates and leaves the critics constant
steps: 10_000
evaluate: {every: 2000}

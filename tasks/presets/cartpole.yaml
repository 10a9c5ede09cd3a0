# Balance a pole on a cart; the quickest to try
env: {id: CartPole-v1, count: 8}
agent:
  kind: ppo
  n_steps: 32
  batch_size: 256
  n_epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  learning_rate: 1e-3
  final_learning_rate: 0
  final_clip_range: 0
  normalize_observations: false
  normalize_rewards: false
steps: 100_000
evaluate: {every: 20_000}

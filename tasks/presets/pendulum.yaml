# Swing a pendulum up, with continuous actions
env: {id: Pendulum-v1, count: 8}
agent:
  kind: ppo
  n_steps: 256
  gamma: 0.9
  learning_rate: 1e-3
  log_std_init: -0.5
steps: 100_000
evaluate: {every: 20_000, episodes: 30}

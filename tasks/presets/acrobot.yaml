# Swing a two-link arm above a line
env: {id: Acrobot-v1, count: 16}
agent:
  kind: ppo
  n_steps: 256
  n_epochs: 4
  gae_lambda: 0.94
steps: 1_000_000
evaluate: {episodes: 50}

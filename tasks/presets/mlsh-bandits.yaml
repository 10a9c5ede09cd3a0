# Learn one sub-policy for each of two hidden goals
env: {id: MovementBandits-v0, count: 128}
agent:
  kind: mlsh
  num_groups: 16
  num_rollouts: 50
steps: 2_561_000 # the prefill, and 40 tasks for each group
evaluate: {every: 640_250, episodes: 80, deterministic: false}

env:
  id: corridor:Corridor
  kwargs: {layout: maps/short.txt}
  count: 2
agent: {kind: ppo, n_steps: 64}
steps: 3000
prefill: {steps: 4}
train: {checkpoint_seconds: 1}
evaluate: {every: 600, episodes: 2}
rollout: {episodes: 3, videos: 0}

# Learn sub-policies for four hidden goals in a grid
env: {id: Fourrooms-v0, count: 128}
agent:
  kind: mlsh
  num_subs: 4
  num_groups: 16
  num_rollouts: 100
steps: 5_121_000 # the prefill, and 40 tasks for each group
evaluate: {every: 1_280_250, episodes: 80, deterministic: false}

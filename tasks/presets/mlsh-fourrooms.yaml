# Learn sub-policies for four hidden goals in a grid
env: {id: Fourrooms-v0, count: 64}
agent:
  kind: mlsh
  num_subs: 6 # more than the goals, since one goal may occupy two
  num_groups: 8
  num_rollouts: 100
  master_gae_lambda: 0.5 # a choice pays at once, so later rewards only add noise
steps: 2_561_000 # the prefill, and 40 tasks for each group
evaluate: {every: 1_280_250, episodes: 80, deterministic: false}

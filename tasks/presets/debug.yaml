# An overlay for a world model's preset, to try it in seconds: rollyard run tia-dmc debug
env: {time_limit: 20}
agent:
  deter_size: 20
  stoch_size: 3
  num_units: 40
  cnn_depth: 3
  precision: 32
  replay_capacity: 10_000
  batch_size: 2
  batch_length: 4
  horizon: 3
  pretrain: 1
  train_every: 20
  train_steps: 1
steps: 80
prefill: {steps: 20}
evaluate: {every: 80, episodes: 1}
rollout: {episodes: 1}

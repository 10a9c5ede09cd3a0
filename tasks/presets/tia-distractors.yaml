# TIA on 16x16 pixels: steer a square to its goal among four others, on a CPU
env: {id: Distractors-v0, count: 4}
agent:
  kind: tia
  stoch_size: 3
  disen_stoch_size: 16
  num_reward_opt_iters: 3
  cnn_depth: 8
  cnn_act: elu
  num_units: 64
  replay_capacity: 50_000
  batch_size: 16
  batch_length: 4
  pretrain: 400
  train_every: 100
  train_steps: 10
  pcont: false
  horizon: 5
  imagine_starts: 32
  discount: 0.9
  actor_entropy: 0.01
steps: 7000
prefill: {steps: 4000}
evaluate: {every: 1000, episodes: 20}

# Dreamer with the weights and updates of tia-distractors, to compare with
env: {id: Distractors-v0, count: 4}
agent:
  kind: dreamer
  deter_size: 50
  stoch_size: 19
  cnn_depth: 12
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

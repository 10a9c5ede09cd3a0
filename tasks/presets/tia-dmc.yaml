# TIA at the papers' size, on cheetah_run from pixels; wants a GPU
env: {id: dmc_cheetah_run, count: 1, action_repeat: 2}
agent:
  kind: tia
  deter_size: 200
  stoch_size: 30
  cnn_depth: 26
  disen_neg_rew_scale: 20_000
  disen_rec_scale: 1.5
  crisp_mask: false
  disen_reward_lr: 6e-4
  num_reward_opt_iters: 20
  num_units: 400
  reward_layers: 2
  value_layers: 3
  pcont_layers: 3
  actor_layers: 4
  precision: 16
  replay_capacity: 510_000
  batch_size: 50
  batch_length: 50
  pretrain: 100
  train_every: 1000
  train_steps: 100
  normalize: false
  free_nats: 3
  kl_balance: false
  pcont: false
  pcont_scale: 10
  model_lr: 6e-4
  actor_lr: 8e-5
  value_lr: 8e-5
  horizon: 15
  imagine_starts: 2500
  discount: 0.99
  value_scale: 1
  slow_value_rate: 1
  normalize_returns: false
  actor_entropy: 0
  action_init_std: 5
  expl_amount: 0.3
steps: 1e6
prefill: {steps: 5000}
train: {checkpoint_seconds: 300}
evaluate: {every: 5000, episodes: 1}
snapshot: {every: 20_000}
rollout: {episodes: 10}

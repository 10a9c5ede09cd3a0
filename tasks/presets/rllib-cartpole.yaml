# Balance a pole with RLlib's PPO; needs the rllib extra
env: {id: CartPole-v1, count: 8}
agent:
  kind: rllib
  algorithm: PPO
  normalize_observations: true
  settings:
    lr: 1e-3
    clip_param: 0.2
    use_kl_loss: false
    grad_clip: 0.5
    train_batch_size_per_learner: 2048
    minibatch_size: 256
    num_epochs: 10
    vf_loss_coeff: 0.01
    vf_clip_param: 10_000
    lambda: 0.95
    model_config: {fcnet_hiddens: [64, 64], vf_share_layers: false}
steps: 80_000
evaluate: {every: 20_000}

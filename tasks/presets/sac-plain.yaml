# Plain SAC with Stable-Baselines3's defaults, on HalfCheetah; needs the mujoco extra
env: {id: HalfCheetah-v4, count: 1}
agent:
  kind: sac
  net_arch: [256, 256]
  batch_size: 256
  learning_starts: 100
  learning_rate: 3e-4
  n_steps: 1
  target_entropy_scale: 1
  batch_norm: false
  weight_norm: false
  categorical_critic: false
  normalize_observations: false
  normalize_rewards: false
steps: 1_000_000

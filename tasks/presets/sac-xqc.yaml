# XQC at its paper's size, on HalfCheetah; needs the mujoco extra, and wants a GPU
env: {id: HalfCheetah-v4, count: 1}
agent:
  kind: sac
  net_arch: [256, 256, 256, 256]
  critic_net_arch: [512, 512, 512, 512]
  batch_size: 256
  gradient_steps: 2
  learning_rate: 3e-4
  final_learning_rate: 3e-5
  gamma: 0.995  # 1 - 5 / T for episodes of T steps, from 0.95 to 0.995
  n_steps: 1
  policy_delay: 3
  target_entropy_scale: 0.5
  batch_norm: true
  weight_norm: true
  categorical_critic: true
  normalize_observations: false
prefill: {steps: 5000}
steps: 1_000_000

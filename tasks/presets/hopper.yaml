# Hop forward in MuJoCo; needs the mujoco extra
env: {id: Hopper-v4, count: 8}
agent:
  kind: ppo
  n_steps: 256
  final_learning_rate: 0
  log_std_init: -1
steps: 1_000_000
evaluate: {episodes: 10}

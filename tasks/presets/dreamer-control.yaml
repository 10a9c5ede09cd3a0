# Swing the control suite's pole up from its state, on a CPU; needs the dmc extra
env: {id: dmc_cartpole_swingup, kwargs: {observation: state}, count: 1, action_repeat: 8}
agent:
  kind: dreamer
  num_units: 64
  train_every: 1000
  train_steps: 50
  horizon: 15
  discount: 0.99
prefill: {steps: 8000}
steps: 100_000
evaluate: {episodes: 3}
rollout: {episodes: 10}

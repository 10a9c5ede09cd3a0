# Three agents share a policy, and cover three landmarks; needs the pettingzoo extra
env: {id: "mpe2:mpe/simple_spread-v4", count: 64, parallel: process}
agent:
  kind: ppo
  n_steps: 25
  batch_size: 1200
  n_epochs: 5
  learning_rate: 2.0e-3
  final_learning_rate: 0
  gamma: 0.9
  gae_lambda: 0.9
  ent_coef: 0.04
steps: 1_500_000
evaluate: {episodes: 50}

# Tic-tac-toe by self-play, scored against a random player; needs the pettingzoo extra
env: {id: "pettingzoo:classic/tictactoe-v3", count: 64}
agent:
  kind: ppo
  self_play: true
  n_steps: 32
  batch_size: 256
  n_epochs: 4
  learning_rate: 2.0e-3
  final_learning_rate: 0
  ent_coef: 0.05
  activation: relu
  net_arch: [128, 128]
steps: 300_000
evaluate: {episodes: 300}

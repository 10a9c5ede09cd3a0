# Balance a pole on a cart with DQN, in 50,000 steps
env: {id: CartPole-v1, count: 1}
agent:
  kind: dqn
  net_arch: [64, 64]
  learning_rate: 1e-3
  final_learning_rate: 0
steps: 50_000
evaluate: {every: 5000}

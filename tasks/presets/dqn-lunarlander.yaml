# Land on the moon with DQN, in 100,000 steps; needs box2d
env: {id: LunarLander-v3, count: 1}
agent:
  kind: dqn
  batch_size: 128
  final_learning_rate: 0
steps: 100_000
evaluate: {every: 4000, episodes: 25}  # the greedy policy changes much from one round to the next

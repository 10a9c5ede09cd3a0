# Balance a pole with a small world model, in 10,000 steps
env: {id: CartPole-v1, count: 1}
agent: {kind: dreamer}
steps: 10_000
evaluate: {every: 1000, episodes: 20}

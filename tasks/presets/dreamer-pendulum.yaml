# Swing a pendulum up with a small world model, in 6,000 steps
env: {id: Pendulum-v1, count: 1}
agent: {kind: dreamer}
steps: 6000
evaluate: {every: 1000, episodes: 20}

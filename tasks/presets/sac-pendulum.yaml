# Swing a pendulum up with SAC's defaults, in 10,000 steps
env: {id: Pendulum-v1, count: 1}
agent: {kind: sac}
steps: 10_000
evaluate: {every: 1000, episodes: 20}

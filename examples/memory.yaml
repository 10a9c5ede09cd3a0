env: {id: "memory:Cue"}
agent: {kind: ppo, memory: gru, memory_size: 16, n_steps: 32, learning_rate: 3e-3}
steps: 10_000

env: {id: "curriculum:Corridor"}
agent: {kind: ppo, n_steps: 64, learning_rate: 1e-3, normalize_observations: false}
train:
  hooks: ["curriculum:Curriculum"]
steps: 60_000
stop: {target_return: 1}

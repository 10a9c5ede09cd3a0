env: {id: "curriculum:Corridor"}
agent:
  kind: ppo
  n_steps: 64
  learning_rate: 1e-3
  normalize_observations: false
  normalize_advantage: false  # once every episode succeeds, advantages are only noise
train:
  hooks: ["curriculum:Curriculum"]
steps: 60_000
evaluate: {every: 3000}
stop: {target_return: 1}

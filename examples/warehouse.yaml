env:
  id: warehouse:Warehouse
  kwargs: {size: 6}
  time_limit: 30
  action_mask: free
  metrics: [success]
agent:
  kind: ppo
  learning_rate: 1e-3
steps: 40_000
evaluate: {every: 10_000, episodes: 50, metric: success}

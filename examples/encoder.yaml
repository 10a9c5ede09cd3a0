env:
  id: CartPole-v1
  wrappers: [{id: "gymnasium.wrappers:FrameStackObservation", kwargs: {stack_size: 3}}]
agent:
  kind: ppo
  encoder: "encoder:temporal"
  net_arch: {pi: [32], vf: [64, 64]}
  n_steps: 64
  n_epochs: 4
  learning_rate: 1e-3
steps: 50_000
stop: {target_return: 200}

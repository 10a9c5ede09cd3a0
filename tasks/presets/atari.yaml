# Breakout from pixels, or the game in env.id; needs the atari extra
env:
  id: ale_py:BreakoutNoFrameskip-v4
  kwargs: {frameskip: 1}  # for the ALE/...-v5 ids, since the wrapper skips frames
  wrappers:
    - {id: "gymnasium.wrappers:AtariPreprocessing", kwargs: {noop_max: 30, frame_skip: 4}}
    - {id: "gymnasium.wrappers:FrameStackObservation", kwargs: {stack_size: 4}}
  lives: lives
  count: 8
agent:
  kind: ppo
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: 2.5e-4
  final_learning_rate: 0
  clip_range: 0.1
  ent_coef: 0.01
  net_arch: []
  clip_rewards: 1
  normalize_rewards: false
steps: 10_000_000
# A policy that always takes its most likely action may never serve the ball.
evaluate: {deterministic: false, max_frames: 27_000}
rollout: {episodes: 30}

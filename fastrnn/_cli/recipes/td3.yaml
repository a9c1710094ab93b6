# `fastrnn train --agent td3`. Edit a copy, and give it to --config.
x-fastrnn:
  num_envs: 6  # each step of them all is one update, and TD3 needs more updates than SAC
  previous_action: True
  previous_reward: True
  decay_learning_rate: True

models:
  scale_actions: True  # the networks see the same range for every action
  separate: True
  policy: &policy
    class: SquashedDeterministicMixin
    # action_limit: 10  # the largest action, for a task that has no bounds
    network:
      - &history
        name: history
        input: OBSERVATIONS
        layers: [32, lstm: 32]
        activations: relu
      - name: net
        input: history
        layers: [64, 64]  # layer norm, which helps SAC, does harm here
        activations: relu
    output: ACTIONS
  target_policy: *policy
  critic_1: &critic
    class: DeterministicMixin
    network:
      - *history
      - name: net
        input: concatenate([history, ACTIONS])
        layers: [64, 64]
        activations: relu
    output: ONE
  critic_2: *critic
  target_critic_1: *critic
  target_critic_2: *critic

memory:
  class: RandomMemory
  memory_size: 100000  # steps of each environment

agent:
  class: TD3
  sequence_length: 16
  batch_size: 24  # sequences
  gradient_steps: 1
  random_timesteps: 100
  learning_starts: 100
  discount_factor: 0.96
  time_limit_bootstrap: True
  polyak: 0.06  # at every other step
  learning_rate: [2.0e-03, 4.0e-03]  # the policy's, then the critics'
  relative_noise: True  # the noise is in half ranges of each action
  exploration_noise: GaussianNoise
  exploration_noise_kwargs: {mean: 0, std: 0.4}
  smooth_regularization_noise: GaussianNoise
  smooth_regularization_noise_kwargs: {mean: 0, std: 0.2}
  smooth_regularization_clip: 0.5
  policy_delay: 2
  rewards_shaper_scale: 0.1
  observation_preprocessor: RunningStandardScaler

trainer:
  class: SequentialTrainer
  timesteps: 5000

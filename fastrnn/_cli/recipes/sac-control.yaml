# `fastrnn train --agent sac`, for several actions. Edit a copy, and give it to --config.
x-fastrnn:
  num_envs: 8  # each step of them all is one update
  previous_action: True
  previous_reward: True
  decay_learning_rate: True

models:
  scale_actions: True  # the networks see the same range for every action
  separate: True
  policy:
    class: SquashedGaussianMixin
    state_dependent_std: True
    # action_limit: 10  # the largest action, for a task that has no bounds
    network:
      - &history
        name: history
        input: OBSERVATIONS
        layers: [lstm: 32]
      - name: net
        input: concatenate([history, OBSERVATIONS])  # so that memory need not carry the present
        layers: [128, layer_norm, 128, layer_norm]
        activations: [null, relu, null, relu]
    output: ACTIONS
  critic_1: &critic
    class: DeterministicMixin
    network:
      - *history
      - name: net
        input: concatenate([history, OBSERVATIONS, ACTIONS])
        layers: [128, layer_norm, 128, layer_norm]
        activations: [null, relu, null, relu]
    output: ONE
  critic_2: *critic
  target_critic_1: *critic
  target_critic_2: *critic

memory:
  class: RandomMemory
  memory_size: 100000  # steps of each environment

agent:
  class: SAC
  sequence_length: 8
  batch_size: 32  # sequences
  gradient_steps: 1
  random_timesteps: 500
  learning_starts: 250
  discount_factor: 0.98
  time_limit_bootstrap: True
  polyak: 0.02
  learning_rate: 2.0e-03
  initial_entropy_value: 0.03
  rewards_shaper_scale: 0.1
  observation_preprocessor: RunningStandardScaler

trainer:
  class: SequentialTrainer
  timesteps: 12500

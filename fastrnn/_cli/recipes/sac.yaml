# `fastrnn train --agent sac`, for one action. Edit a copy, and give it to --config.
x-fastrnn:
  num_envs: 10
  previous_action: True  # with the reward, it tells a pendulum's angle from its velocity
  previous_reward: True
  decay_learning_rate: True

models:
  scale_actions: True  # the networks see the same range for every action
  separate: True
  policy:
    class: SquashedGaussianMixin
    # action_limit: 10  # the largest action, for a task that has no bounds
    network:
      - &history
        name: history
        input: OBSERVATIONS
        layers: [32, lstm: 32]
        activations: relu
      - name: net
        input: history
        layers: [64, layer_norm, 64, layer_norm]  # with the norms, it needs fewer updates
        activations: [null, relu, null, relu]
    output: ACTIONS
  critic_1: &critic
    class: DeterministicMixin
    network:
      - *history
      - name: net
        input: concatenate([history, ACTIONS])
        layers: [64, layer_norm, 64, layer_norm]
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
  sequence_length: 16
  batch_size: 24  # sequences
  gradient_steps: 1
  learning_starts: 100
  discount_factor: 0.96  # for actions that pay within some tens of steps
  time_limit_bootstrap: True
  polyak: 0.03
  learning_rate: 4.0e-03
  rewards_shaper_scale: 0.1
  observation_preprocessor: RunningStandardScaler

trainer:
  class: SequentialTrainer
  timesteps: 4000

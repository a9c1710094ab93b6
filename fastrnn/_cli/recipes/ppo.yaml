# `fastrnn train --agent ppo`. Edit a copy, and give it to --config.
x-fastrnn:
  num_envs: auto
  previous_action: True
  previous_reward: True
  decay_learning_rate: True

models:
  separate: False  # the value's loss also teaches the recurrent layer what to remember
  policy:
    class: GaussianMixin  # for discrete actions, the command takes a categorical one
    network: &network
      - name: net
        input: OBSERVATIONS
        layers: [32, lstm: 64, 64]
        activations: elu
    output: ACTIONS
  value:
    class: DeterministicMixin
    network: *network
    output: ONE

memory:
  class: RandomMemory
  memory_size: -1  # one rollout

agent:
  class: PPO
  rollouts: 64
  sequence_length: 16
  learning_epochs: 6
  mini_batches: 4
  discount_factor: 0.96
  gae_lambda: 0.8
  time_limit_bootstrap: True
  learning_rate: 3.0e-03
  ratio_clip: 0.1
  value_clip: 0
  value_loss_scale: 1.0
  entropy_loss_scale: 0.005
  observation_preprocessor: RunningStandardScaler
  value_preprocessor: RunningStandardScaler

trainer:
  class: SequentialTrainer
  timesteps: 8192

# `fastrnn train --agent ppo`, for one continuous action. Edit a copy, and give it to --config.
x-fastrnn:
  num_envs: 16  # a small rollout gives a small budget many updates
  previous_action: True
  previous_reward: True
  decay_learning_rate: True
  final_gae_lambda: 0.98  # agent.gae_lambda rises to this; null keeps it constant

models:
  scale_actions: True  # the networks see every action's range as -2 to 2
  separate: False  # the value's loss also teaches the recurrent layer what to remember
  policy:
    class: GaussianMixin
    network: &network
      - name: net
        input: OBSERVATIONS
        layers: [64, layer_norm, lstm: 64, 64, layer_norm]
        activations: [null, relu, null, null, relu]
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
  rollouts: 128
  sequence_length: 32
  learning_epochs: 6
  mini_batches: 8
  discount_factor: 0.98
  gae_lambda: 0.7
  time_limit_bootstrap: True
  learning_rate: 2.0e-03
  ratio_clip: 0.2
  value_clip: 0
  value_loss_scale: 1.0
  entropy_loss_scale: 0.025  # with less, a pendulum settles for a slow swing-up
  observation_preprocessor: RunningStandardScaler
  value_preprocessor: RunningStandardScaler  # so the size of the rewards does not matter

trainer:
  class: SequentialTrainer
  timesteps: 16384

# TD3 with a GRU in each network. For skrl 1.4.3 and 2.
seed: 42

models:
  separate: True
  policy: &policy
    class: SquashedDeterministicMixin
    action_limit: 1.0
    network:
      - name: net
        input: OBSERVATIONS
        layers: [128, layer_norm, gru: 64, 128]
        activations: [null, silu, null, silu]
    output: ACTIONS
  target_policy: *policy
  critic_1: &critic
    class: DeterministicMixin
    network:
      - name: history
        input: OBSERVATIONS
        layers: [128, layer_norm, gru: 64]
        activations: [null, silu, null]
      - name: net
        input: concatenate([history, ACTIONS])
        layers: [128, 128]
        activations: silu
    output: ONE
  critic_2: *critic
  target_critic_1: *critic
  target_critic_2: *critic

memory:
  class: RandomMemory
  memory_size: 1024  # steps of each environment

agent:
  class: TD3
  sequence_length: 16
  burn_in: 8
  batch_size: 256  # sequences
  learning_rate: 5.0e-04
  random_timesteps: 32
  learning_starts: 64
  exploration_noise: GaussianNoise
  exploration_noise_kwargs: {mean: 0.0, std: 0.1}
  smooth_regularization_noise: GaussianNoise
  smooth_regularization_noise_kwargs: {mean: 0.0, std: 0.2}
  smooth_regularization_clip: 0.5
  observation_preprocessor: RunningStandardScaler
  experiment:
    directory: td3_gru
    experiment_name: ""

trainer:
  class: SequentialTrainer
  timesteps: 50000
  environment_info: log

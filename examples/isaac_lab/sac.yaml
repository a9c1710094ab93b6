# SAC with a GRU in each network. For skrl 1.4.3 and 2.
seed: 42

models:
  separate: True
  policy:
    class: SquashedGaussianMixin
    action_limit: 1.0
    network:
      - name: net
        input: OBSERVATIONS
        layers: [128, gru: 64, 128]
        activations: elu
    output: ACTIONS
  critic_1: &critic
    class: DeterministicMixin
    network:
      - name: history
        input: OBSERVATIONS
        layers: [128, gru: 64]
        activations: elu
      - name: net
        input: concatenate([history, ACTIONS])
        layers: [128, 128]
        activations: elu
    output: ONE
  critic_2: *critic
  target_critic_1: *critic
  target_critic_2: *critic

memory:
  class: RandomMemory
  memory_size: 1024  # steps of each environment

agent:
  class: SAC
  sequence_length: 16
  batch_size: 256  # sequences
  learning_rate: 5.0e-04
  random_timesteps: 32
  learning_starts: 64
  observation_preprocessor: RunningStandardScaler
  experiment:
    directory: sac_gru
    experiment_name: ""

trainer:
  class: SequentialTrainer
  timesteps: 50000
  environment_info: log

# PPO for Isaac-Ant-v0, with an LSTM that the policy and the value share. For skrl 1.4.3 and 2.
seed: 42

models:
  separate: False
  policy:
    class: GaussianMixin
    network: &trunk
      - name: net
        input: OBSERVATIONS
        layers: [256, lstm: 128, 64]
        activations: elu
    output: ACTIONS
  value:
    class: DeterministicMixin
    network: *trunk
    output: ONE

memory:
  class: RandomMemory
  memory_size: -1  # one rollout

agent:
  class: PPO
  rollouts: 16
  sequence_length: 16
  learning_epochs: 4
  mini_batches: 2
  discount_factor: 0.99
  lambda: 0.95
  learning_rate: 3.0e-04
  learning_rate_scheduler: KLAdaptiveLR
  learning_rate_scheduler_kwargs:
    kl_threshold: 0.008
  state_preprocessor: RunningStandardScaler
  value_preprocessor: RunningStandardScaler
  grad_norm_clip: 1.0
  value_clip: 0.2
  clip_predicted_values: True
  value_loss_scale: 1.0
  rewards_shaper_scale: 0.6
  time_limit_bootstrap: True
  experiment:
    directory: ant_lstm
    experiment_name: ""

trainer:
  class: SequentialTrainer
  timesteps: 8000
  environment_info: log

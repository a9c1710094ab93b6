# PPO for Isaac-Cartpole-Camera-Showcase-Dict-Box-Direct-v0: convolutions on the image, joined to
# the joints' velocities, then a GRU. For skrl 1.4.3 and 2.
seed: 42

models:
  separate: False
  policy:
    class: GaussianMixin
    network: &trunk
      - name: image
        input: permute(OBSERVATIONS["camera"], (0, 3, 1, 2))
        layers:
          - conv2d: {out_channels: 32, kernel_size: 8, stride: 4}
          - conv2d: {out_channels: 64, kernel_size: 4, stride: 2}
          - flatten
          - linear: 128
        activations: relu
      - name: net
        input: concatenate([image, OBSERVATIONS["joint-velocities"]])
        layers:
          - gru: {hidden_size: 128, num_layers: 1}
          - linear: 64
        activations: [null, elu]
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
  rollouts: 64
  sequence_length: 16
  learning_epochs: 4
  mini_batches: 32
  learning_rate: 1.0e-04
  learning_rate_scheduler: KLAdaptiveLR
  learning_rate_scheduler_kwargs:
    kl_threshold: 0.008
  value_preprocessor: RunningStandardScaler
  grad_norm_clip: 1.0
  value_loss_scale: 1.0
  experiment:
    directory: cartpole_camera_gru
    experiment_name: ""

trainer:
  class: SequentialTrainer
  timesteps: 32000
  environment_info: log

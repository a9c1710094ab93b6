x-fastrnn: {env: 'tests.cli.stored_task:Stored-camera-v0', num_envs: 2, previous_action: true,
  previous_reward: true, decay_learning_rate: true, final_gae_lambda: 0.98}
models:
  separate: false
  policy:
    class: CategoricalMixin
    network:
    - name: net
      input: OBSERVATIONS
      layers:
      - 4
      - layer_norm
      - {lstm: 4}
      - 4
      - layer_norm
      activations: [null, relu, null, null, relu]
    output: ACTIONS
  value:
    class: DeterministicMixin
    network:
    - name: net
      input: OBSERVATIONS
      layers:
      - 4
      - layer_norm
      - {lstm: 4}
      - 4
      - layer_norm
      activations: [null, relu, null, null, relu]
    output: ONE
memory: {class: RandomMemory, memory_size: -1}
agent:
  class: PPO_RNN
  rollouts: 4
  sequence_length: 2
  learning_epochs: 1
  mini_batches: 1
  discount_factor: 0.98
  gae_lambda: 0.5
  time_limit_bootstrap: true
  learning_rate: 0.002
  ratio_clip: 0.2
  value_clip: 0
  value_loss_scale: 1.0
  entropy_loss_scale: 0.04
  observation_preprocessor: RunningStandardScaler
  value_preprocessor: RunningStandardScaler
  experiment: {checkpoint_interval: 100, write_interval: 0}
trainer: {class: SequentialTrainer, timesteps: 12}
seed: 0

x-fastrnn: {env: 'tests.cli.stored_task:Stored-td3-v0', num_envs: 2, previous_action: true,
  previous_reward: true, decay_learning_rate: true, final_gae_lambda: null}
models:
  separate: true
  policy:
    class: SquashedDeterministicMixin
    network:
    - name: history
      input: OBSERVATIONS
      layers:
      - 4
      - {lstm: 4}
      activations: relu
    - name: net
      input: history
      layers: [4, 4]
      activations: relu
    output: ACTIONS
  target_policy:
    class: SquashedDeterministicMixin
    network:
    - name: history
      input: OBSERVATIONS
      layers:
      - 4
      - {lstm: 4}
      activations: relu
    - name: net
      input: history
      layers: [4, 4]
      activations: relu
    output: ACTIONS
  critic_1:
    class: DeterministicMixin
    network:
    - name: history
      input: OBSERVATIONS
      layers:
      - 4
      - {lstm: 4}
      activations: relu
    - name: net
      input: concatenate([history, ACTIONS])
      layers: [4, 4]
      activations: relu
    output: ONE
  critic_2:
    class: DeterministicMixin
    network:
    - name: history
      input: OBSERVATIONS
      layers:
      - 4
      - {lstm: 4}
      activations: relu
    - name: net
      input: concatenate([history, ACTIONS])
      layers: [4, 4]
      activations: relu
    output: ONE
  target_critic_1:
    class: DeterministicMixin
    network:
    - name: history
      input: OBSERVATIONS
      layers:
      - 4
      - {lstm: 4}
      activations: relu
    - name: net
      input: concatenate([history, ACTIONS])
      layers: [4, 4]
      activations: relu
    output: ONE
  target_critic_2:
    class: DeterministicMixin
    network:
    - name: history
      input: OBSERVATIONS
      layers:
      - 4
      - {lstm: 4}
      activations: relu
    - name: net
      input: concatenate([history, ACTIONS])
      layers: [4, 4]
      activations: relu
    output: ONE
memory: {class: RandomMemory, memory_size: 100000}
agent:
  class: TD3_RNN
  sequence_length: 2
  batch_size: 2
  gradient_steps: 1
  random_timesteps: 2
  learning_starts: 6
  discount_factor: 0.96
  time_limit_bootstrap: true
  polyak: 0.06
  learning_rate: [0.002, 0.004]
  exploration_noise: GaussianNoise
  exploration_noise_kwargs: {mean: 0, std: 20.010000610351565}
  smooth_regularization_noise: GaussianNoise
  smooth_regularization_noise_kwargs: {mean: 0, std: 10.005000305175782}
  smooth_regularization_clip: 25.012500762939453
  policy_delay: 2
  rewards_shaper_scale: 0.1
  observation_preprocessor: RunningStandardScaler
  experiment: {checkpoint_interval: 100, write_interval: 0}
trainer: {class: SequentialTrainer, timesteps: 12}
seed: 0

# What `--cell` changes in each recipe: the layer that replaces the LSTM, and keys of the agent.
# A MinGRU needs a stack, because its gates see the past only through the layers below.
# An LRU needs sequences that are longer than the delay to be learnt, and a low learning rate.
ppo:
  mingru:
    layer: {hidden_size: 64, num_layers: 4}
    agent: {mini_batches: 32, learning_rate: 4.0e-03}
  lru:
    layer: {hidden_size: 128}
    agent: {sequence_length: 128, learning_epochs: 2, mini_batches: 16, learning_rate: 1.0e-03}
ppo-one-action:
  mingru:
    layer: {hidden_size: 64, num_layers: 4}
ppo-control:
  mingru:
    layer: {hidden_size: 64, num_layers: 4}
    agent: {learning_rate: 2.0e-03}
sac: &off_policy
  mingru:
    layer: {hidden_size: 32, num_layers: 2}
sac-control: *off_policy
td3: *off_policy
ddpg: *off_policy

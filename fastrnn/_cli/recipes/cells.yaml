# What `--cell` changes in each recipe: the layer that replaces the LSTM, and keys of the agent.
# A MinGRU's gates see the past only through the layers below, so it needs a stack.
# An LRU's step turns each unit's phase, so a long memory needs long sequences and a low rate.
ppo:
  mingru:
    layer: {hidden_size: 64, num_layers: 4}
  lru:
    layer: {hidden_size: 128}
    agent: {sequence_length: 128, learning_epochs: 2, mini_batches: 16, learning_rate: 1.0e-03}
ppo-control:
  mingru:
    layer: {hidden_size: 64, num_layers: 2}
  lru:
    layer: {hidden_size: 64}
    agent: {sequence_length: 32}
sac: &off_policy
  mingru:
    layer: {hidden_size: 32, num_layers: 2}
td3: *off_policy
ddpg: *off_policy

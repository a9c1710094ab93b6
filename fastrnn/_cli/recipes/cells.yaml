# What `--cell` changes in each recipe: the layer that replaces the LSTM, and keys of the agent.
# A MinGRU's gates see the past only through the layers below, so it needs a stack and more steps.
# An update turns the phases of an LRU, so a long memory needs long sequences and a low rate.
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

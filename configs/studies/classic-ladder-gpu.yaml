# classic-ladder for one GPU. Its largest size reads the novels about once.
base:
  task: lm
  model: {layers: 4, heads: 6, max_len: 256, base_width: 48}
  data: {train: novels, tokenizer: char}
  train: {batch_size: 32, log_every: 50, checkpoint_every: 5000}
  optimizer: {name: muon, embedding_rate_scale: 4, schedule: linear, decay_fraction: 0.6}
seeds: 5
margin: 0.02
tokens_per_parameter: 20
learning_rates: [3.75e-3, 7.5e-3, 1.5e-2, 3e-2, 6e-2]
sweep_each_size: true
keep_weights: false
sizes:
  width-48: {model.width: 48}
  width-96: {model.width: 96}
  width-144: {model.width: 144}
  width-240: {model.width: 240}
variants:
  full: {}
  one-head: {model.heads: 1}
  no-positions: {model.position: none}
  two-layers: {model.layers: 2}
  no-feed-forward: {model.ffn: none}
  no-residual: {model.residual: false}

format_version: 1
seeds: 1
margin: null
learning_rates: null
metric: null
split: valid
batch_seeds: null
base:
  model:
    width: 8
    heads: 2
    layers: 1
    max_len: 16
    ffn_width: 8
  data:
    train: text.txt
  train:
    steps: 4
    batch_size: 4
  optimizer:
    name: muon
variants:
  full: {}

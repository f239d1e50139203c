format_version: 1
seeds: 2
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
    dropout: 0.1
  data:
    train: text.txt
  train:
    steps: 4
    batch_size: 4
  optimizer:
    learning_rate: 0.01
    weight_decay: 0.1
    name: muon
variants:
  full: {}
  mine:
    model.ffn: mixed
    model.attention: query_gated

# Does a causal model need to be told positions? scripts/position_study.py repeats this with BPE
# tokens and longer rows, then probes the trained models and runs them past their training length.
base:
  task: lm
  model: {width: 96, layers: 3, heads: 3, ffn_width: 512, max_len: 64}
  data: {train: shakespeare, tokenizer: char}
  train: {steps: 400, batch_size: 24, log_every: 20}
  optimizer: {name: muon, learning_rate: 1e-2, embedding_rate_scale: 4, schedule: linear, decay_fraction: 0.6}
seeds: 3
margin: 0.02
variants:
  no-positions: {model.position: none}
  learned: {model.position: learned}
  rope: {model.position: rope}

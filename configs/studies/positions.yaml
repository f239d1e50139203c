# Does a causal model need to be told positions? scripts/position_study.py repeats this with BPE
# tokens and longer rows, then probes the trained models and runs them past their training length.
base:
  task: lm
  model: {width: 128, layers: 4, heads: 4, max_len: 64}
  data: {train: shakespeare, tokenizer: char}
  train: {steps: 600, batch_size: 32, checkpoint_every: 600, log_every: 20}
  optimizer: {name: muon, embedding_rate_scale: 4, weight_decay: 0.1}
seeds: 3
margin: 0.02
learning_rates: [3e-3, 1e-2, 3e-2]
variants:
  no-positions: {model.position: none}
  learned: {model.position: learned}
  rope: {model.position: rope}
  sinusoidal: {model.position: sinusoidal}
  alibi: {model.position: alibi}

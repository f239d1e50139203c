# Classifies bank customers' questions into 77 intents. Trained from scratch.
task: classification
model:
  width: 128
  layers: 2
  heads: 4
  ffn_width: 256
  max_len: 128
  position: rope
  dropout: 0.3
  init_std: 0.02
data: {train: banking77, tokenizer: bpe, vocab_size: 2048, lowercase: true}
train: {steps: 2000, batch_size: 64, label_smoothing: 0.1}
optimizer: {name: muon, learning_rate: 3e-3, schedule: linear, weight_decay: 0.1}

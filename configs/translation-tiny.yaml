# English to German on generated sentences. Offline, in under a minute on a laptop.
task: translation
model:
  width: 64
  layers: 2
  heads: 4
  ffn_width: 128
  max_len: 128
  position: sinusoidal
  tie_embeddings: true
  scale_embeddings: true
data: {train: toy-translation, tokenizer: bpe, vocab_size: 1024}
train: {steps: 400, batch_size: 32, label_smoothing: 0.1, checkpoint_every: 200}
optimizer: {learning_rate: 5e-3}

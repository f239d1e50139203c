# A classifier of generated sentences. Offline, in under a minute on a laptop.
task: classification
model: {width: 64, layers: 2, heads: 4, ffn_width: 128, max_len: 128, position: rope, dropout: 0.1, init_std: 0.05}
data: {train: toy-classification, tokenizer: bpe, vocab_size: 2048, lowercase: true}
train: {steps: 400, batch_size: 32, checkpoint_every: 200}
optimizer: {learning_rate: 2e-3}

# A character model of the Python language reference. Offline, in under a minute on a laptop.
task: lm
model: {width: 96, layers: 2, heads: 4, max_len: 64}
data: {train: python-docs, tokenizer: char}
train: {steps: 600, batch_size: 16, checkpoint_every: 200}
optimizer: {name: muon, learning_rate: 1e-2, embedding_rate_scale: 4}

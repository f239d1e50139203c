# English to German on lowercased, tokenised Multi30k, scored as papers score it.
task: translation
model:
  width: 128
  layers: 3
  heads: 4
  ffn_width: 384
  max_len: 128
  position: sinusoidal
  ffn: relu
  bias: false
  tie_embeddings: true
  scale_embeddings: true
  dropout: 0.2
data: {train: multi30k-tok, tokenizer: bpe, vocab_size: 4096, lowercase: true}
train: {steps: 5400, batch_tokens: 2048, label_smoothing: 0.1, checkpoint_every: 600}
optimizer:
  name: muon
  learning_rate: 5e-3
  schedule: linear
  warmup_steps: 100
  decay_fraction: 0.7
  weight_decay: 0.1
decoding: {beam_size: 5, bleu_tokenize: none}

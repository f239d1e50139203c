# The base translator of "Attention Is All You Need" (Vaswani et al. 2017).
# Set data.train to one table or to [source_file, target_file].
task: translation
model:
  vocab_size: 37000
  max_len: 256
  width: 512
  layers: 6
  heads: 8
  ffn: relu
  ffn_width: 2048
  position: sinusoidal
  norm_placement: post
  tie_embeddings: true
  scale_embeddings: true
  head_bias: false
  dropout: 0.1
data:
  tokenizer: bpe
  vocab_size: 37000
  valid_fraction: 0.001
train:
  steps: 100000
  batch_tokens: 24576
  label_smoothing: 0.1
  checkpoint_every: 1500
  keep_checkpoints: 5
  average_checkpoints: 5
optimizer:
  learning_rate: 7e-4  # The peak of the paper's schedule: (512 * 4000) ** -0.5.
  schedule: inverse_sqrt
  warmup_steps: 4000
  weight_decay: 0
  clip_norm: null
  beta2: 0.98
  eps: 1e-9
decoding:
  beam_size: 4
  length_penalty: 0.6
runtime:
  scan: true  # Each batch length compiles separately, which takes many minutes if unrolled.

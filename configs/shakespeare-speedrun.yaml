# A short way to nanoGPT's CPU result: a validation loss of 1.898 at context 64.
task: lm
model:
  width: 96
  layers: 2
  heads: 3
  max_len: 64
  position: rope
  norm: rmsnorm
  qk_norm: true
  ffn: relu2
  bias: false
  zero_init: true
data: {train: shakespeare, tokenizer: char}
train: {steps: 280, batch_size: 16}
optimizer:
  name: muon
  learning_rate: 1e-2
  embedding_rate_scale: 10
  head_rate_scale: 0.8
  schedule: linear
  warmup_steps: 0
  decay_fraction: 0.6
  weight_decay: 0
  beta1: 0.8
  beta2: 0.95
  momentum: 0.85

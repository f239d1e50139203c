# Quickly reaches nanoGPT's CPU result: a validation loss of 1.898 at context 64.
task: lm
model:
  width: 64
  layers: 2
  heads: 2
  max_len: 64
  position: rope
  norm: rmsnorm
  ffn: relu2
  bias: false
  zero_init: true
data: {train: shakespeare, tokenizer: char}
train: {steps: 305, batch_size: 16}
optimizer:
  name: muon
  learning_rate: 2e-2
  embedding_rate_scale: 7
  head_rate_scale: 0.55
  schedule: linear
  warmup_steps: 0
  decay_fraction: 0.55
  weight_decay: 0.07
  clip_norm: null
  beta1: 0.8
  beta2: 0.95
  momentum: 0.88

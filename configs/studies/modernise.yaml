# From the 2017 design to today's. Each variant adds one change to the one above it, and the
# feed-forward width is adjusted to keep the parameter count about the same.
base:
  task: lm
  model:
    width: 96
    layers: 4
    heads: 4
    max_len: 64
    position: sinusoidal
    norm_placement: post
    ffn: relu
    scale_embeddings: true
  data: {train: shakespeare, tokenizer: char}
  train: {steps: 600, batch_size: 16, checkpoint_every: 600, log_every: 20}
  optimizer: {warmup_steps: 60, weight_decay: 0.1}
seeds: 3
margin: 0.02
learning_rates: [2.5e-3, 5e-3, 1e-2]
variants:
  original: {}
  pre-norm:
    model: {norm_placement: pre}
  rmsnorm:
    model: {norm_placement: pre, norm: rmsnorm}
  rope:
    model: {norm_placement: pre, norm: rmsnorm, position: rope}
  swiglu:
    model: {norm_placement: pre, norm: rmsnorm, position: rope, ffn: swiglu, ffn_width: 256}
  shared-kv:
    model: {norm_placement: pre, norm: rmsnorm, position: rope, ffn: swiglu, ffn_width: 304, kv_heads: 1}

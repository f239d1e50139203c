# The shape of Llama 2 7B, 6,738,415,616 parameters, laid out for a TPU v5e-256.
# Set data.train to your text. On another slice, set mesh.fsdp to its number of chips.
task: lm
model:
  vocab_size: 32000
  max_len: 4096
  width: 4096
  layers: 32
  heads: 32
  ffn: swiglu
  ffn_width: 11008
  position: rope
  norm: rmsnorm
  bias: false
  init_std: 0.02
data:
  tokenizer: bpe
  vocab_size: 32000
  valid_fraction: 0.0001
train:
  steps: 500000  # About 2 trillion tokens.
  batch_size: 1024
  checkpoint_every: 250
optimizer:
  learning_rate: 3e-4
  warmup_steps: 2000
  final_rate_scale: 0.1
  weight_decay: 0.1
  beta2: 0.95
  eps: 1e-5
mesh:
  fsdp: 256
runtime:
  remat: true

# GPT-2's smallest model: 124,439,808 parameters. Set data.train to your text.
task: lm
model:
  vocab_size: 50257
  max_len: 1024
  width: 768
  layers: 12
  heads: 12
  ffn: gelu_tanh
  tie_embeddings: true
  head_bias: false
  init_std: 0.02
data:
  tokenizer: openai-community/gpt2
  valid_fraction: 0.001
train:
  steps: 20000  # About 10 billion tokens.
  batch_size: 512
  micro_batches: 16  # Gradient accumulation, 32 rows at a time. Lower it on more than 32 devices.
  checkpoint_every: 1000
optimizer:
  learning_rate: 6e-4
  warmup_steps: 700
  final_rate_scale: 0.1
  weight_decay: 0.1
  beta2: 0.95
runtime:
  scan: false  # Unrolled layers compile more slowly, but avoid scan's copies of the activations.

# The test of ideas-forecast.json: the baseline of the `ideas` ladder and its best two ideas, at ten
# times the compute of its largest size. The rate is the one that the baseline chose there.
base:
  task: lm
  model: {width: 288, heads: 18, layers: 4, head_dim: 16, max_len: 64, base_width: 32}
  model.position: rope
  model.norm: rmsnorm
  model.ffn: swiglu
  model.bias: false
  data: {train: "novels:train", valid: "novels:valid", tokenizer: bpe, vocab_size: 1024}
  train: {steps: 1111, batch_size: 16, log_every: 50, checkpoint_every: 200}
  optimizer: {name: muon, learning_rate: 1.5e-2, embedding_rate_scale: 4, schedule: linear, decay_fraction: 0.6}
seeds: 2
tune: false
margin: 0.02
equal: flops
keep_weights: false
variants:
  baseline: {}
  short-convolution: {model.block: short_convolution}
  hashed-ngrams: {model.first_layers: [{}, {block: engram}]}

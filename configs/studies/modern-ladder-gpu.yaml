# modern-ladder for one GPU, with four layers. Its largest size reads the novels about once.
base:
  task: lm
  model: {layers: 4, head_dim: 32, max_len: 256, base_width: 64}
  model.position: rope
  model.norm: rmsnorm
  model.ffn: swiglu
  model.bias: false
  data: {train: novels, tokenizer: char}
  train: {batch_size: 32, log_every: 50, checkpoint_every: 5000}
  optimizer: {name: muon, embedding_rate_scale: 4, schedule: linear, decay_fraction: 0.6}
seeds: 5
margin: 0.02
equal: flops
tokens_per_parameter: 16
learning_rates: [3.75e-3, 7.5e-3, 1.5e-2, 3e-2, 6e-2]
sweep_each_size: true
keep_weights: false
sizes:
  width-64: {model: {width: 64, heads: 2}, variants.experts.model.ffn_width: 85}
  width-96: {model: {width: 96, heads: 3}, variants.experts.model.ffn_width: 128}
  width-160: {model: {width: 160, heads: 5}, variants.experts.model.ffn_width: 213}
  width-256: {model: {width: 256, heads: 8}, variants.experts.model.ffn_width: 341}
variants:
  dense: {}
  design-2017:
    model: {position: sinusoidal, norm: layernorm, norm_placement: post, ffn: relu, bias: true}
    model.scale_embeddings: true
  experts: {model.moe: {experts: 8, top_k: 2}}
  gated-delta-hybrid: {model.layer_pattern: [{attention: gated_delta}, {}]}
  short-convolution: {model.block: short_convolution}

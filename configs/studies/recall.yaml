# Which layers can look up a value by its key? Variants must share their data, so run it again
# with more pairs, and three tokens for each:
#   jaxformer ablate recall data.recall.pairs=16 model.max_len=48 --out runs/recall-16
base:
  task: lm
  model: {width: 32, layers: 2, heads: 2, ffn: none, position: rope, max_len: 12}
  data: {train: recall, recall: {pairs: 4, keys: 32}}
  train: {steps: 500, batch_size: 16, log_every: 20}
  optimizer: {name: muon}
seeds: 3
learning_rates: [3e-3, 1e-2, 3e-2]
margin: 0.02
variants:
  two-layers: {}
  one-layer: {model.layers: 1}
  window-16: {model.window: 16}
  gated-delta: {model.attention: gated_delta}

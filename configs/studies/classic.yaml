# The six variants from the online lesson "The Transformer from Scratch" (1 September 2026),
# at its model size and number of steps.
base: lm-classic
train.batch_size: 8
seeds: 5
margin: 0.02
variants:
  full: {}
  one-head: {model.heads: 1}
  no-positions: {model.position: none}
  two-layers: {model.layers: 2}
  no-feed-forward: {model.ffn: none}
  no-residual: {model.residual: false}

# The classic model's size in the 2017 design: sinusoidal positions, post-norm LayerNorm, ReLU.
base: lm-classic
model: {position: sinusoidal, norm_placement: post, ffn: relu, scale_embeddings: true}
optimizer: {learning_rate: 1e-3}

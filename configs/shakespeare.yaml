# A good character model of Shakespeare, in minutes on a laptop.
base: shakespeare-speedrun
model: {width: 128, layers: 4, heads: 4, max_len: 128, qk_norm: true}
train: {steps: 1100, batch_size: 16}
optimizer: {learning_rate: 8e-3, embedding_rate_scale: 10, weight_decay: 0.1, momentum: 0.92}

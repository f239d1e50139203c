# A character model of Shakespeare that is as good as a few minutes of a laptop allow.
base: shakespeare-speedrun
model: {width: 128, layers: 4, heads: 4, max_len: 128}
train: {steps: 1200, batch_size: 16, checkpoint_every: 200}
optimizer: {learning_rate: 7e-3, weight_decay: 0.1, momentum: 0.95}

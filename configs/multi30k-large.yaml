# A larger translator of tokenised Multi30k, for a GPU.
base: multi30k-tok
model: {width: 256, layers: 4, ffn_width: 768, dropout: 0.3}
train: {steps: 6000, batch_tokens: 4096, checkpoint_every: 2000}
optimizer: {learning_rate: 3e-3, weight_decay: 0.2}

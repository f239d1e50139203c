# Settings for fine-tuning, with a low learning rate. Add init_from=MODEL and data.train=FILE.
# Also set task, unless you are training a language model.
data: {max_len: 128}
train: {steps: 200, batch_size: 8, checkpoint_every: 100}
optimizer: {learning_rate: 5e-5, schedule: linear}

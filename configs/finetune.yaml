# Gentle settings for a pretrained model. Add init_from=MODEL, data.train=FILE and, unless it is
# a language model, the task.
data: {max_len: 128}
train: {steps: 200, batch_size: 8, checkpoint_every: 100}
optimizer: {learning_rate: 5e-5, schedule: linear}

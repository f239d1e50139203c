# The classic 1.9M-parameter character model: the defaults of ModelConfig.
task: lm
data: {train: shakespeare, tokenizer: char}
train: {steps: 1200, batch_size: 32, checkpoint_every: 200}
optimizer: {learning_rate: 2e-3}

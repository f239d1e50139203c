# The classic character model of 1,924,536 parameters: the defaults of ModelConfig.
task: lm
model: {vocab_size: 312}  # As in the published ablation. Shakespeare has fewer characters.
data: {train: shakespeare, tokenizer: char}
train: {steps: 1200, batch_size: 32, checkpoint_every: 200}
optimizer: {learning_rate: 2e-3}

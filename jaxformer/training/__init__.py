"""The train step, the optimizers, and the loop around them."""

from jaxformer.training.step import TrainState, make_train_step

__all__ = ["TrainState", "make_train_step"]

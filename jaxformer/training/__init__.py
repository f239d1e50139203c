"""The train step, the optimizers, the mesh, checkpoints, and the loop that ties them together."""

from jaxformer.training.step import TrainState, make_train_step

__all__ = ["TrainState", "make_train_step"]

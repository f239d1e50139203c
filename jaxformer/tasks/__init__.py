"""The three tasks. Each ties a model to its data, its loss and its metrics."""

from jaxformer.models import LanguageModel, Model, Seq2Seq
from jaxformer.tasks.classification import Classification
from jaxformer.tasks.lm import LanguageModelling
from jaxformer.tasks.losses import cross_entropy
from jaxformer.tasks.task import Task
from jaxformer.tasks.translation import Translation

__all__ = ["TASKS", "Task", "cross_entropy", "task_name"]

TASKS: dict[str, type[Task]] = {
    "lm": LanguageModelling,
    "classification": Classification,
    "translation": Translation,
}


def task_name(model: Model) -> str:
    """The task that a model's family serves."""
    if isinstance(model, LanguageModel):
        return "lm"
    return "translation" if isinstance(model, Seq2Seq) else "classification"

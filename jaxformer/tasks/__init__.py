"""The tasks. Each ties a model to its data, its loss and its metrics."""

from jaxformer.models import Model
from jaxformer.tasks.classification import Classification
from jaxformer.tasks.lm import LanguageModelling
from jaxformer.tasks.losses import cross_entropy
from jaxformer.tasks.masked_lm import MaskedLanguageModelling
from jaxformer.tasks.task import Task
from jaxformer.tasks.translation import Translation

__all__ = ["TASKS", "Task", "cross_entropy", "task_name"]

TASKS: dict[str, type[Task]] = {
    task.name: task
    for task in (LanguageModelling, Classification, Translation, MaskedLanguageModelling)
}


def task_name(model: Model) -> str:
    """The task that a model's family serves."""
    return next(name for name, task in TASKS.items() if isinstance(model, task.families))

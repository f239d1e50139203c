"""`jaxformer evaluate`."""

from jaxformer.cli.common import Json, Model, Overrides, Plugins, print_json, start
from jaxformer.cli.scores import print_scores


def command(
    model: Model, overrides: Overrides = None, plugin: Plugins = None, as_json: Json = False
) -> None:
    """Score a model on its held-out splits, or on data.test=FILE."""
    start(plugin)
    from jaxformer.api import evaluate

    (print_json if as_json else print_scores)(evaluate(model, overrides or ()))

"""Lists a model's modules, so that a user can choose LoRA targets."""

from transformers import PreTrainedModel

from core.errors import TuneryError
from core.models.config import load_config, skeleton
from core.models.modules import module_groups
from core.models.resolving import ModelQuery, resolve_model
from core.protocol.tasks import PlanTask
from core.spec.plan import Head, ModelModules, Start


def list_modules(task: PlanTask) -> ModelModules:
    query = ModelQuery(task.spec["model"], task.parent, task.spec.get("revision"))
    start = resolve_model(query, task.access).start
    model = _trainable_skeleton(start)
    return ModelModules(
        base=start.base,
        architecture=type(model).__name__,
        parameters=model.num_parameters(),
        modules=module_groups(model),
    )


def _trainable_skeleton(start: Start) -> PreTrainedModel:
    """Builds the model with its own head or, for a bare encoder, with the first that it takes."""
    config = load_config(start.base, start.config_overrides)
    heads: list[Head] = ["tokens", "score", "masks"] if start.head == "tokens" else [start.head]
    refusals: dict[Head, TuneryError] = {}
    for head in heads:
        try:
            return skeleton(start.base, config, head)
        except TuneryError as error:
            if error.code != "unsupported_model":
                raise
            refusals[head] = error
    raise refusals.get("score", refusals[start.head])

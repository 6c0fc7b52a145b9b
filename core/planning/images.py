"""Decides whether a job can take images, and sets up the reading of them."""

from collections.abc import Iterator

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.data.images.encoding import ImageEncoder
from core.data.images.store import IMAGES, ImageStore
from core.errors import TuneryError
from core.models.processor import load_processor
from core.models.vision import why_no_images
from core.protocol.tasks import PlanTask
from core.spec.graders import RewardModelGrader
from core.spec.job import JobSpec
from core.spec.judge import JudgeGrader
from core.spec.plan import Plan, Start

_WITHOUT_IMAGES = 'To leave an image column out, set "images": "" in data.columns.'


def image_encoder(
    spec: JobSpec,
    task: PlanTask,
    start: Start,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
) -> ImageEncoder:
    """Returns what takes in the job's images, or refuses the first one if the job can take none."""
    max_side = spec.data.max_image_side if spec.data else None
    store = ImageStore(
        task.output / IMAGES if task.output else None,
        lambda: load_processor(start.base, tokenizer, model.config, max_side),
    )
    return ImageEncoder(
        store,
        tokenizer,
        max_side,
        slot_id=getattr(model.config, "image_token_id", None),
        refusal=_refusal(spec, start, model),
        keeps_all=task.output is not None,
    )


def warn_of_blind_graders(plan: Plan) -> Iterator[str]:
    """Yields a warning for each model that grades completions without being shown their images."""
    spec = plan.spec
    for grader in [*(spec.sampling.graders if spec.sampling else []), *spec.evaluation.graders]:
        if plan.images and isinstance(grader, JudgeGrader | RewardModelGrader):
            yield (
                f"The grader '{grader.label}' is not shown the images, so it cannot tell whether a "
                "completion is true to them. To grade that, compare completions with a column."
            )


def _refusal(spec: JobSpec, start: Start, model: PreTrainedModel) -> TuneryError | None:
    if start.head != "tokens":
        name = (spec.objective or spec.algorithm).name
        return TuneryError(
            f"Only a model that writes text token by token can take images, and `{name}` works on "
            f"another kind. Choose another algorithm. {_WITHOUT_IMAGES}",
            code="unsupported_setting",
            param="algorithm",
        )
    if spec.objective and spec.objective.teaching:
        return TuneryError(
            f"Distillation takes text alone, since a teacher is shown no images. {_WITHOUT_IMAGES}",
            code="unsupported_setting",
            param="algorithm",
        )
    if reason := why_no_images(model):
        return TuneryError(
            f"'{start.base.name}' cannot read images: {reason}. Choose a model that does, such as "
            f"Qwen3.5, Gemma 4 or Ministral 3. {_WITHOUT_IMAGES}",
            code="text_only_model",
            param="model",
        )
    return None

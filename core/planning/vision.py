"""Plans the vision tower: whether it can train as the spec asks, and what it adds to the load."""

from PIL import Image

from core.errors import unsupported
from core.fixes import propose
from core.models.vision import vision_parameters
from core.planning.draft import Draft
from core.sizing.vision import Tower
from core.spec.data_summary import ImageSummary

_FIELD = "training.train_vision_tower"


def plan_tower(draft: Draft, images: ImageSummary | None) -> Tower | None:
    """Returns the tower's sizes if the job has images. The skeleton must have its adapter."""
    spec = draft.spec
    trains = spec.trains and spec.training.train_vision_tower
    if images is None:
        if trains:
            problem = "No row has an image, so the vision tower would learn nothing. Add images"
            raise unsupported(_FIELD, problem + ", or set " + propose(_FIELD, False) + ".")
        return None
    if trains and not any(weight.requires_grad for weight in vision_parameters(draft.model)):
        raise unsupported(
            _FIELD,
            "The adapter that this job goes on training has no layer in the vision tower. Give "
            "`lora` settings of your own, so that the job starts from its merge, or set "
            + propose(_FIELD, False)
            + ".",
        )
    largest = draft.images.store.processor.inputs(Image.new("RGB", images.largest))
    return Tower.of(draft.model, largest, images, trains=trains)

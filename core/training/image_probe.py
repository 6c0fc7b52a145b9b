"""A probe with an image for a merge job, which has no rows to take one from."""

from PIL import Image

from core.models.config import load_config, skeleton
from core.models.lora import fitted_config
from core.models.probe import Probe
from core.models.processor import load_processor
from core.models.vision import vision_modules, why_no_images
from core.workspace.job import Job


def image_probe(job: Job, text_ids: list[int]) -> Probe | None:
    """Returns a probe of a drawn image, if the adapter has layers that text would not test."""
    start = job.plan.start
    config = load_config(start.base, start.config_overrides)
    if start.head != "tokens" or why_no_images(model := skeleton(start.base, config, start.head)):
        return None
    _, shapes, _ = fitted_config(model, job.start_adapter())
    if not any(f".{tower}." in name for tower in vision_modules(model) for name in shapes):
        return None
    picture = Image.radial_gradient("L").convert("RGB")
    processor = load_processor(start.base, job.tokenizer, config, max(picture.size))
    ids = job.tokenizer.encode(processor.expansion(picture.size).text, add_special_tokens=False)
    return Probe.of_image(ids, text_ids, processor.inputs(picture))

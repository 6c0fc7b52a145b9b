"""What an export of a job with images needs besides: a working processor, and a way to use it."""

from typing import Any

import torch
from PIL import Image

from core.errors import TuneryError
from core.models.config import load_tokenizer
from core.models.processor import load_processor
from core.spec.plan import ModelSource, Plan

# The part of the model card's snippet that follows the loading of `model`. It is a Jinja template.
ASKING_WITH_IMAGE = """\
from PIL import Image, ImageOps
from transformers import AutoProcessor

processor = AutoProcessor.from_pretrained(folder)
image = ImageOps.exif_transpose(Image.open("image.png")).convert("RGBA")
image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
{% if spec.data.max_image_side %}
image.thumbnail(({{ spec.data.max_image_side }}, {{ spec.data.max_image_side }}), \
Image.LANCZOS, reducing_gap=None)  # as in training
{% endif %}
parts = [{"type": "image"}, {"type": "text", "text": "What is in this image?"}]
messages = [{% if system %}{"role": "system", "content": \
[{"type": "text", "text": {{ system | quoted }}}]}, {% endif %}{"role": "user", "content": parts}]
text = processor.apply_chat_template(messages, add_generation_prompt=True)
settings = {{ plan.images.processor_settings }}  # the resolution that the model was trained on
inputs = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt", \
**settings)
output = model.generate(**inputs.to(model.device), max_new_tokens=32)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"""


def processor_fault(export: ModelSource, plan: Plan, config: Any) -> str | None:
    """Returns how the export fails to read an image as training did, if it does."""
    if plan.images is None or plan.spec.data is None:
        return None
    picture = Image.radial_gradient("L").convert("RGB").resize(plan.images.largest)
    tokenizer, side = load_tokenizer(export), plan.spec.data.max_image_side
    wanted = load_processor(plan.start.base, tokenizer, config, side).inputs(picture)
    try:
        found = load_processor(export, tokenizer, config, side).inputs(picture)
    except TuneryError:
        return "has no image processor that transformers can load"
    if found.keys() != wanted.keys() or not all(torch.equal(found[n], wanted[n]) for n in wanted):
        return "has a processor that reads an image differently from its base's"
    return None

"""Takes in the images of chat requests, with the processor of the model that they are for."""

from functools import cache, partial

from PIL import Image
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.data.example import ImageSpan
from core.data.images.encoding import ImageEncoder
from core.data.images.store import ImageStore
from core.errors import TuneryError
from core.models.processor import load_processor
from core.models.vision import why_no_images
from core.protocol.chat import Trained
from core.sizing.vision import Tower
from core.spec.data_summary import ImageSummary
from core.spec.plan import Start


class ModelImages:
    """One model's way of reading images. A job's images are bounded as they were in training."""

    def __init__(
        self,
        start: Start,
        outline: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        trained: Trained | None,
    ) -> None:
        parent = trained.parent if trained else None
        data = (parent.plan.spec.data or parent.merged_data) if parent and parent.plan else None
        self._max_side = data.max_image_side if data else None
        self._outline, self._tokenizer = outline, tokenizer
        self._processor = cache(
            partial(load_processor, start.base, tokenizer, outline.config, self._max_side)
        )
        reason = why_no_images(outline) if start.head == "tokens" else "it writes no text in order"
        self._refusal = None
        if reason:
            message = f"This model cannot read images: {reason}. Leave them out, or ask another."
            self._refusal = TuneryError(message, code="text_only_model", param="messages")

    def for_request(self) -> ImageEncoder:
        """Returns an encoder that holds one request's images in memory."""
        return ImageEncoder(
            ImageStore(None, self._processor),
            self._tokenizer,
            self._max_side,
            slot_id=getattr(self._outline.config, "image_token_id", None),
            refusal=self._refusal,
        )

    def tower(self, encoder: ImageEncoder, spans: list[ImageSpan]) -> Tower | None:
        """Returns the vision tower's sizes for a request's images, or None if it has none."""
        if not spans:
            return None
        slots = {span["key"]: encoder.expansion(span["key"]).slots for span in spans}
        largest = max(slots, key=slots.__getitem__)
        images = ImageSummary(
            distinct=len(slots), tokens=sum(slots.values()), most_tokens=slots[largest]
        )
        inputs = encoder.store.processor.inputs(Image.new("RGB", encoder.sizes[largest]))
        return Tower.of(self._outline, inputs, images, trains=False)

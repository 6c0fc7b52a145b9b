"""What a diffusion model's folder needs beside its weights, and the code that loads and samples."""

import shutil
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from core.models import unmasking
from core.models.config import load_config, mapped_layout
from core.models.families import DENOISER_FILE
from core.spec.diffusion import Denoiser
from core.spec.plan import ModelSource

SAMPLING = """\
prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

# This model fills masks, so `generate` does not serve. Its sampler is in the folder.
import sys

sys.path.insert(0, folder)
from unmasking import Unmasking, unmask

settings = Unmasking.load(folder)  # takes changes, such as steps=16 or temperature=0.5
[reply] = unmask(model, [prompt], settings)
print(tokenizer.decode(reply, skip_special_tokens=True))"""


def write_denoiser(denoiser: Denoiser, folder: Path) -> None:
    (folder / DENOISER_FILE).write_text(denoiser.model_dump_json(indent=1))
    shutil.copyfile(unmasking.__file__, folder / "unmasking.py")
    GenerationConfig(eos_token_id=denoiser.stop_ids, use_cache=False).save_pretrained(folder)


def both_ways_options(
    base: ModelSource, options: dict[str, Any], overrides: dict[str, Any]
) -> list[str]:
    """Returns code that sets `options` to load an adapter's base with bidirectional attention."""
    own = {name: value for name, value in options.items() if name not in overrides}
    lines = [f"options = {own!r}"]
    if layout := mapped_layout(base):
        fields = load_config(base, overrides).to_diff_dict()
        lines.append(f'options["config"] = AutoConfig.for_model(**{fields!r})')
        return lines + [f'options["key_mapping"] = {layout.renames!r}'] * bool(layout.renames)
    return [
        *lines,
        f'config = options["config"] = AutoConfig.from_pretrained({base.name!r}, **{options!r})',
        "for part in (config, config.get_text_config()):",
        "    part.is_causal = part.use_cache = False",
    ]

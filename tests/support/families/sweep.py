"""Plans a default job on every causal and image-text architecture that transformers has.

    python -m tests.support.families.sweep [model_type ...]

Each gets transformers' default config, which is mostly that of a real model, and no weights.
"""

import json
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import transformers
from safetensors.torch import save_file
from transformers.models.auto import modeling_auto

from core.errors import TuneryError
from core.planning.planner import make_plan
from core.spec.hardware import Device
from tests.support.rig import Rig
from tests.support.tiny import echo_rows, make_tokenizer

ARCHITECTURES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    }
)
HUGE_GPU = Device(
    id="GPU-0", kind="cuda", name="GPU", memory_bytes=2**44, capability=9.0, fast_bfloat16=True
)


def write_without_weights(folder, config):
    """Writes a checkpoint without weights. A plan accepts it, since it loads none."""
    folder.mkdir(parents=True)
    config.save_pretrained(folder)
    save_file({}, folder / "model.safetensors")
    make_tokenizer().save_pretrained(folder)
    return folder


def outcome(folder, model_type, architecture):
    """Returns what came of the plan, and any message. Only a TuneryError counts as a refusal."""
    rig = Rig(folder, [], HUGE_GPU)
    try:
        config = transformers.AutoConfig.for_model(model_type, architectures=[architecture])
        model = write_without_weights(folder / architecture, config)
    except Exception as error:
        return "no default config", str(error)
    task = rig.plan_task(model, echo_rows(4)).model_copy(update={"free_disk_bytes": 2**50})
    try:
        plan = make_plan(task)
    except TuneryError as error:
        return "refused", error.message
    rough = [warning for warning in plan.warnings if "estimate is rough" in warning]
    return ("planned, with a rough estimate", rough[0]) if rough else ("planned", "")


def main(wanted):
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = Counter()
    for model_type, architecture in ARCHITECTURES:
        if model_type in wanted or not wanted:
            with tempfile.TemporaryDirectory() as folder:
                result, message = outcome(Path(folder), model_type, architecture)
            counts[result] += 1
            print(architecture, result, message, sep="\t", flush=True)
    print(json.dumps(counts))


if __name__ == "__main__":
    main(sys.argv[1:])

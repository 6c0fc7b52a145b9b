"""The `adapter` export: the LoRA weights alone, which peft loads on the base model."""

import shutil
from pathlib import Path

from peft import load_peft_weights
from safetensors.torch import load_file, save_file

from core.export.card import python_snippet
from core.export.check import check_model, check_placement, failed, loading_options
from core.export.entry import ExportFormat, ModelSizes, Usage
from core.export.survival import survived
from core.folders import MANIFEST
from core.models import sources
from core.models.config import load_config, load_tokenizer, skeleton
from core.models.families import is_encoder
from core.models.heads import model_class, sequence_head
from core.models.labels import LABEL_FIELDS, label_names
from core.models.loading import load_base
from core.models.lora import fitted_config, load_adapter, renamed_key
from core.models.parts import any_layer, fused_experts
from core.models.probe import Probe, mean_kl
from core.models.provenance import Provenance
from core.models.quantization import (
    bnb_config,
    quantized_parameters,
    quantizes_experts,
    stored_quantization,
    stored_settings,
)
from core.models.weight_files import needs_dequantizing
from core.models.writing.diffusion import both_ways_options
from core.spec.job import JobSpec
from core.spec.objective import scores_sequences
from core.spec.report import ExportCheck
from core.spec.weights import EightBit, FourBit
from core.workspace.evidence import Evidence, digest, observe
from core.workspace.job import Job
from core.workspace.loading import fits_unquantized

_TRAINING_STATE = ["*.pt", "*.pth", "trainer_state.json", "best.json"]
# These lines of the snippet do what `keep_trainable_layout` does. The repacked kernel also refuses
# some layer widths.
_WITHOUT_REPACKING = [
    "for layer in base.modules():  # or some CPUs would round each 4-bit product to 16 bits",
    "    layer.support_avx512bf16_for_cpu = False",
]
_STORED_FORMATS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}


def write(job: Job, weights: Path, folder: Path) -> None:
    shutil.copytree(weights, folder, ignore=shutil.ignore_patterns(MANIFEST, *_TRAINING_STATE))
    _rename_for_published_class(job, folder)


def _rename_for_published_class(job: Job, folder: Path) -> None:
    """Renames the tensors of a checkpoint that was trained on a multimodal model's text-only class.

    On the published class, peft would load none of them and only warn.
    """
    model = skeleton(job.base, load_config(job.base, {}), job.plan.start.head)
    config, _, renames = fitted_config(model, folder)
    if renames:
        path = folder / "adapter_model.safetensors"
        tensors = {renamed_key(key, renames): t.clone() for key, t in load_file(path).items()}
        save_file(tensors, path, metadata={"format": "pt"})
        config.save_pretrained(str(folder))


def check(job: Job, folder: Path, start: Evidence, trained: Evidence) -> ExportCheck:
    """Loads the adapter on the base that its own record names, and checks its tensors exactly."""
    plan, record = job.plan, Provenance.read(folder)
    assert record and record.base
    export = sources.local(folder, remote_code=plan.start.tokenizer.remote_code)
    device = job.device if job.fits_one_device or fits_unquantized(plan, job.device) else "cpu"
    base = load_base(
        record.base,
        dtype=plan.dtype,
        quantization=record.quantization,
        config_overrides=record.config_overrides,
        pad_id=load_tokenizer(export).pad_token_id if scores_sequences(plan.start.head) else None,
        **loading_options(plan, device),
    )
    *_, renames = fitted_config(base, folder)
    if renames:
        raise failed("adapter", f"names tensors that {type(base).__name__} does not have")
    model = load_adapter(base, folder, trainable=False)
    check_placement("adapter", model, device)
    result = check_model("adapter", export, plan, model, start, trained)
    if digest(load_peft_weights(str(folder), "cpu")) != trained.adapter_sha256:
        raise failed("adapter", "does not hold the trained tensors")
    if plan.dtype != "float32":  # Under autocast, as in training, the arithmetic is no loss.
        again = observe(model, Probe(trained.probe), plan, with_rounding=False)
        result.survived = survived(mean_kl(trained.log_probs, again.log_probs), result.kl_start)
    return result


def size(spec: JobSpec, sizes: ModelSizes) -> int:
    return sizes.adapter


def refusal(spec: JobSpec) -> str | None:
    return None if spec.lora else 'This job trains no adapter. Export "merged" alone.'


def usage(job: Job) -> Usage:
    return Usage("A LoRA adapter", "peft", python_snippet(job, _loading_code(job)))


def _loading_code(job: Job) -> list[str]:
    base, quantization = job.base, job.spec.quantization
    options = {"dtype": job.plan.dtype, **job.plan.start.config_overrides}
    options |= {} if base.is_local else {"revision": base.revision}
    options |= {"trust_remote_code": True} if base.remote_code else {}
    head, config = job.plan.start.head, load_config(base, {})
    loader = model_class(head, config).__name__
    if head == "score":
        options = {name: value for name, value in options.items() if name not in LABEL_FIELDS}
        options["num_labels"] = 1
    if head == "labels":
        options["id2label"] = dict(enumerate(label_names(job.plan.start)))
    if scores_sequences(head):
        options["pad_token_id"] = job.tokenizer.pad_token_id
        options |= {"ignore_mismatched_sizes": True} if sequence_head(config) else {}
    lines = [
        "from peft import PeftModel",
        f"from transformers import {loader}, AutoTokenizer, GenerationConfig",
        "",
        'folder = "."',
        f"options = {options!r}",
    ]
    if head == "masks" and not is_encoder(config):
        lines[4:] = both_ways_options(base, options, job.plan.start.config_overrides)
        lines[1] += ", AutoConfig"
    model, rounded = skeleton(base, config, head), []
    if needs_dequantizing(config):
        settings_class = _STORED_FORMATS[stored_settings(config)["quant_method"]]
        lines[1] += f", {settings_class}"
        lines.append(f'options["quantization_config"] = {settings_class}(dequantize=True)')
        rounded = quantized_parameters(model, quantization) if quantization else []
    elif quantization and not stored_quantization(config):
        settings = bnb_config(quantization, job.plan.dtype, model).to_diff_dict()
        settings = {name: value for name, value in settings.items() if not name.startswith("_")}
        lines[1] += ", BitsAndBytesConfig"
        lines.append(f'options["quantization_config"] = BitsAndBytesConfig(**{settings!r})')
        rounded = list(fused_experts(model)) if quantizes_experts(quantization) else []
    lines.append(f"base = {loader}.from_pretrained({base.name!r}, **options)")
    if isinstance(quantization or stored_quantization(config), FourBit):
        lines += _WITHOUT_REPACKING
    if quantization and rounded:
        lines[0:0] = ["import re", "", "from bitsandbytes import functional"]
        lines += _rounding_code(rounded, quantization)
    rows = job.plan.vocabulary.embedding_rows
    lines.append(f"base.resize_token_embeddings({rows}, mean_resizing=False)  # for added tokens")
    if head == "tokens":
        lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)  # stops")
    return [*lines, "model = PeftModel.from_pretrained(base, folder)"]


def _rounding_code(names: list[str], quantization: FourBit | EightBit) -> list[str]:
    """Returns code that rounds, as training did, the weights that transformers cannot quantise."""
    pattern = "|".join(sorted({any_layer(name) for name in names}))
    if isinstance(quantization, FourBit):
        options = {
            "compress_statistics": quantization.double_quant,
            "quant_type": quantization.method,
        }
        value = f"functional.dequantize_4bit(*functional.quantize_4bit(weight.data, **{options!r}))"
    else:
        codes = "functional.int8_vectorwise_quant(weight.data.half())[:2]"
        value = f"functional.int8_vectorwise_dequant(*{codes})"
    return [
        "for name, weight in base.named_parameters():  # the adapter was fitted to rounded values",
        f'    if re.fullmatch(r"{pattern}", name):',
        f"        weight.data.copy_({value})",
    ]


def advice(spec: JobSpec) -> str:
    return "It holds the trained tensors exactly, so training changed little. Train more."


FORMAT = ExportFormat(write, check, size, usage, refusal, is_default=True, advice=advice)

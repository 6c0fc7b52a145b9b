"""The model card: what an export is, how to load it, and how to make it again."""

import json
from importlib.metadata import version

import jinja2

from core.export.card_report import as_text, evaluation_section
from core.models.config import load_config, skeleton
from core.models.families import is_encoder
from core.models.heads import model_class
from core.models.parts import any_layer, fused_experts
from core.models.provenance import Provenance
from core.models.quantization import (
    bnb_config,
    quantized_parameters,
    quantizes_experts,
    stored_quantization,
    stored_settings,
)
from core.models.weight_files import needs_dequantizing
from core.models.writing.diffusion import SAMPLING, both_ways_options
from core.spec.report import ExportCheck, Report
from core.spec.weights import EightBit, FourBit
from core.workspace.job import Job

_LIBRARIES = ("tunery", "torch", "transformers", "peft", "trl", "bitsandbytes")
# As `keep_trainable_layout` does. The repacked kernel also refuses some widths.
_WITHOUT_REPACKING = [
    "for layer in base.modules():  # or some CPUs would round each 4-bit product to 16 bits",
    "    layer.support_avx512bf16_for_cpu = False",
]
_STORED_FORMATS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
_CARD = """\
---
library_name: {{ "peft" if is_adapter else "transformers" }}
pipeline_tag: {{ "text-classification" if scores else "text-generation" }}
{% if not base.is_local %}
base_model: {{ base.name | quoted }}
{% endif %}
tags: [tunery, {{ spec.algorithm.name }}]
---

# {{ (spec.name or job.id) | text }}

{{ "A LoRA adapter" if is_adapter else "A whole model in " ~ plan.export_dtype }}, made by Tunery.

| | |
|---|---|
| Job | {{ job.id }} |
{% if plan.start.parent %}
| Started from | {{ plan.start.parent }} |
{% endif %}
{% if plan.start.ancestors %}
| Lineage | {{ (plan.start.origin.name if plan.start.origin else "…") | text }}\
{% for ancestor in plan.start.ancestors %}\
 → {{ ancestor.job_id | text }} ({{ ancestor.algorithm | text }}, step {{ ancestor.step }})\
{% endfor %} → this job ({{ spec.algorithm.name }}) |
{% endif %}
{% for name, model in plan.reward_models.items() %}
| Reward model {{ name | text }} | {{ (model.parent or model.base.name) | text }} |
{% endfor %}
| Base | {{ base.name | text }} |
| Base revision | {{ base.revision }} |
{% if spec.quantization %}
| Base quantisation | {{ spec.quantization.method }} |
{% endif %}
{% for source, digest in plan.data_sha256.items() %}
| SHA-256 of the {{ source }} data | {{ digest }} |
{% endfor %}
| Steps | {{ plan.steps }}{{ " planned; this is the best checkpoint, of step %d" % step
    if spec.training.keep_best }} |
| Verdict | {{ report.verdict }} |
| KL from the trained model | {{ "%.2g (the starting model: %.2g; the limit: %.2g)" | format(
    check.kl_export, check.kl_start, check.threshold) }} |
{% if not check.conclusive %}
| Check | Inconclusive: training moved the model by no more than rounding does |
{% endif %}
| Libraries | {{ libraries }} |
{{ evaluation }}
## Use

```python
{{ loading }}
tokenizer = AutoTokenizer.from_pretrained(folder)
messages = [{% if system %}{"role": "system", "content": {{ system | quoted }}}, {% endif %}\
{"role": "user", "content": "Hello"}]
{% if scores %}
messages.append({"role": "assistant", "content": "Hello! How can I help?"})
inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
print(model(**inputs.to(model.device)).logits.item())
{% elif plan.diffusion %}
{{ unmasking }}
{% else %}
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs.to(model.device), max_new_tokens=32)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
{% endif %}
```

## Resolved spec

```json
{{ spec.model_dump_json(indent=2, exclude=["trackers"]) }}
```
"""


def write_card(job: Job, check: ExportCheck, report: Report) -> None:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": as_text, "quoted": lambda s: json.dumps(s, ensure_ascii=False)}
    is_adapter, record = check.artifact == "adapter", Provenance.read(job.exports / check.artifact)
    card = environment.from_string(_CARD).render(
        job=job,
        plan=job.plan,
        spec=job.spec,
        base=job.base,
        check=check,
        report=report,
        evaluation=evaluation_section(report),
        step=record.step if record else 0,
        is_adapter=is_adapter,
        scores=job.plan.start.head == "score",
        unmasking=SAMPLING,
        system=job.spec.data and job.spec.data.system_prompt,
        libraries=", ".join(f"{name} {version(name)}" for name in _LIBRARIES),
        loading="\n".join(_adapter_loading(job) if is_adapter else _merged_loading(job)),
    )
    (job.exports / check.artifact / "README.md").write_text(card, encoding="utf-8")


def _merged_loading(job: Job) -> list[str]:
    trust = ", trust_remote_code=True" if job.base.remote_code else ""
    loader = model_class(job.plan.start.head, load_config(job.base, {})).__name__
    return [
        f"from transformers import {loader}, AutoTokenizer",
        "",
        'folder = "."',
        f"model = {loader}.from_pretrained(folder{trust})",
    ]


def _adapter_loading(job: Job) -> list[str]:
    base, quantization = job.base, job.spec.quantization
    options = {"dtype": job.plan.dtype, **job.plan.start.config_overrides}
    options |= {} if base.is_local else {"revision": base.revision}
    options |= {"trust_remote_code": True} if base.remote_code else {}
    head, config = job.plan.start.head, load_config(base, {})
    loader = model_class(head, config).__name__
    if head == "score":
        options |= {"num_labels": 1, "pad_token_id": job.tokenizer.pad_token_id}
        options |= {"ignore_mismatched_sizes": True} if config.num_labels > 2 else {}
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
        lines += _rounding(rounded, quantization)
    rows = job.plan.vocabulary.embedding_rows
    lines.append(f"base.resize_token_embeddings({rows}, mean_resizing=False)  # for added tokens")
    if head == "tokens":
        lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)  # stops")
    return [*lines, "model = PeftModel.from_pretrained(base, folder)"]


def _rounding(names: list[str], quantization: FourBit | EightBit) -> list[str]:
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

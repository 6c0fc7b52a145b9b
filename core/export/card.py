"""The model card: what an export is, how to load it, and how to make it again."""

import json
from importlib.metadata import version
from pathlib import Path

import jinja2

from core.export.card_report import as_text, evaluation_section
from core.export.entry import Usage
from core.export.images import ASKING_WITH_IMAGE
from core.models.provenance import Provenance
from core.models.writing.diffusion import SAMPLING
from core.spec.objective import scores_sequences
from core.spec.report import ExportCheck, Report
from core.workspace.job import Job

_LIBRARIES = ("tunery", "torch", "transformers", "peft", "trl", "bitsandbytes")
_CARD = """\
---
library_name: {{ usage.library }}
pipeline_tag: {{ "text-classification" if scores else
    "image-text-to-text" if plan.images else "text-generation" }}
{% if not base.is_local %}
base_model: {{ base.name | quoted }}
{% endif %}
tags: [tunery, {{ spec.algorithm.name }}]
---

# {{ (spec.name or job.id) | text }}

{{ usage.summary }}, made by Tunery.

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
{% for role, name, model in plan.frozen_models("training") %}
| {{ role.name | capitalize }}{{ " " ~ name | text if name != role.name }} \
| {{ (model.parent or (model.adapter or model.base).name) | text }} |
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
| Verdict | {{ report.verdict }}{{ (". " ~ report.caveat) | text if report.caveat }} |
| KL from the trained model | {{ "%.2g (the starting model: %.2g; the limit: %.2g)" | format(
    check.kl_export, check.kl_start, check.threshold) }} |
{% if check.gguf and check.gguf.kl_unquantized is not none %}
| KL before quantisation, to which the limit applies | {{ "%.2g" % check.gguf.kl_unquantized }} |
{% endif %}
{% if check.survived is not none %}
| Share of the fine-tune that survived | {{ "%.1f%%" % (100 * check.survived) }}\
{{ ". " ~ check.warning if check.warning }} |
{% endif %}
{% if check.gguf %}
| Checked in llama.cpp | {{ check.gguf.llama_cpp | text }} |
{% endif %}
{% if not check.conclusive %}
| Check | Inconclusive: training moved the model by no more than rounding does |
{% endif %}
| Libraries | {{ libraries }} |
{{ evaluation }}
## Use

```{{ usage.language }}
{{ usage.snippet }}
```

{% for note in (check.gguf.notes if check.gguf else []) %}
- {{ note | text }}
{% if loop.last %}

{% endif %}
{% endfor %}
## Resolved spec

```json
{{ spec.model_dump_json(indent=2, exclude=["trackers"]) }}
```
"""
_PYTHON = """\
{{ loading }}
tokenizer = AutoTokenizer.from_pretrained(folder)
{% if plan.start.head == "labels" %}
{% if spec.data and spec.data.prompt_template %}
text = {{ spec.data.prompt_template | quoted }}  # with a row's columns filled in
{% else %}
text = "Hello"
{% endif %}
inputs = tokenizer(text, truncation=True, max_length={{ spec.training.max_length }}, \
return_tensors="pt")
logits = model(**inputs.to(model.device)).logits
print(model.config.id2label[logits.argmax().item()])
{% else %}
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
{% endif %}
"""


def write_card(job: Job, folder: Path, usage: Usage, check: ExportCheck, report: Report) -> None:
    record = Provenance.read(folder)
    card = _render(
        _CARD,
        job,
        usage=usage,
        check=check,
        report=report,
        evaluation=evaluation_section(report),
        step=record.step if record else 0,
        libraries=", ".join(f"{name} {version(name)}" for name in _LIBRARIES),
    )
    (folder / "README.md").write_text(card, encoding="utf-8")


def python_snippet(job: Job, loading: list[str]) -> str:
    """Returns code that runs the model once, after `loading`, which sets `folder` and `model`."""
    system = job.spec.data and job.spec.data.system_prompt
    template = "{{ loading }}\n" + ASKING_WITH_IMAGE if job.plan.images else _PYTHON
    code = _render(template, job, loading="\n".join(loading), system=system, unmasking=SAMPLING)
    return code.removesuffix("\n")


def _render(template: str, job: Job, **values: object) -> str:
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": as_text, "quoted": lambda s: json.dumps(s, ensure_ascii=False)}
    scores = scores_sequences(job.plan.start.head)
    return environment.from_string(template).render(
        job=job, plan=job.plan, spec=job.spec, base=job.base, scores=scores, **values
    )

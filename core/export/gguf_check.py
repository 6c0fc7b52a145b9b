"""Checks a GGUF export in llama.cpp itself: its tokens, template, stop tokens and outputs."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from core.export.check import SHARE_OF_START, TIMES_ROUNDING, failed, measured
from core.export.gguf_files import PROJECTOR, model_file, unquantized_file, work_folder
from core.export.llama_cpp import comparing
from core.export.llama_cpp.converter import model_settings
from core.export.llama_cpp.programs import LlamaCpp, ProgramFailed
from core.export.llama_cpp.prompting import is_thinking_off
from core.export.llama_cpp.server import LlamaServer, RequestRefused, serving
from core.export.ollama.modelfile import modelfile_for
from core.folders import remove
from core.models.config import load_config
from core.models.probe import mean_kl
from core.models.quantization import stored_settings
from core.models.writing.configs import Fields
from core.spec.report import ExportCheck, GgufCheck
from core.workspace.evidence import Evidence
from core.workspace.job import Job

# A 16-bit merge may lose the same share of a fine-tune as in the other exports, but no more than
# this many nats: a fault such as a wrong RoPE base can be small beside a strong fine-tune.
MOST_LOST = 0.05
FLOOR = 1e-4  # llama.cpp looks some activation functions up in float16
_SPARE_CONTEXT = 64


class _Distance(NamedTuple):
    """A file's KL from the trained model, beside the starting model's."""

    kl: float
    kl_start: float
    threshold: float

    @property
    def passes(self) -> bool:
        return self.kl <= self.threshold


def check(job: Job, folder: Path, start: Evidence, trained: Evidence) -> ExportCheck:
    try:
        result = _check(job, LlamaCpp.find(job.task.access.llama_cpp), folder, start, trained)
    except (ProgramFailed, RequestRefused) as error:
        raise failed("gguf", f"does not run in llama.cpp ({error})") from error
    remove(work_folder(job))
    return result


def _check(
    job: Job, llama_cpp: LlamaCpp, folder: Path, start: Evidence, trained: Evidence
) -> ExportCheck:
    file, sample, tokenizer = folder / model_file(job), job.plan.training_sample, job.tokenizer
    plain = comparing.accepted(tokenizer, comparing.plain_conversations(sample.system_prompt))
    projector = folder / PROJECTOR if sample.has_images else None
    with serving(llama_cpp, file, _context(trained), projector) as server:
        for fault in chain(
            comparing.token_faults(
                tokenizer, sample.rows, partial(server.tokenize, as_prompt=False)
            ),
            comparing.template_faults(tokenizer, plain, server),
            comparing.stop_faults(tokenizer, job.plan.vocabulary, sample.rows, server),
        ):
            raise failed("gguf", fault)
        stops = [token for token in job.plan.vocabulary.stop_ids if server.stops_on(token)]
        notes = [*_notes(job, server, stops), *modelfile_for(job).notes]
        distances = _distances(job, server, start, trained)
    if not all(math.isfinite(each.kl) for each in distances):
        raise failed("gguf", "gives NaN in llama.cpp")

    settings = model_settings(llama_cpp, file)
    on_rows, _ = judged = distances
    if not all(each.passes for each in distances):
        judged = _check_unquantized(job, llama_cpp, settings, start, trained)
    _check_rope_bases(job, settings)
    result = measured("gguf", "cpu", on_rows.kl, on_rows.kl_start, trained, on_rows.threshold)
    result.gguf = GgufCheck(
        file=file.name,
        quantization=job.spec.gguf_type,
        llama_cpp=llama_cpp.version(),
        rows=len(sample.rows),
        conversations=len(plain),
        stop_tokens=tokenizer.convert_ids_to_tokens(stops),
        kl_unquantized=None if judged is distances else judged[0].kl,
        kl_on_prompt=judged[1].kl,
        notes=notes,
    )
    return result


def _distances(
    job: Job, server: LlamaServer, start: Evidence, trained: Evidence
) -> list[_Distance]:
    """Measures the server's model on the probe's completions, and then inside its prompt."""
    assert start.on_prompt and trained.on_prompt
    # llama.cpp rounds what it multiplies with weights that were published quantised.
    is_exact = job.plan.export_dtype == "float32" and not stored_settings(load_config(job.base, {}))
    distances = []
    for before, after in ((start, trained), (start.on_prompt, trained.on_prompt)):
        kl_start = mean_kl(after.log_probs, before.log_probs)
        lost = 0 if is_exact else min(SHARE_OF_START * kl_start, MOST_LOST)
        threshold = lost + TIMES_ROUNDING * after.kl_rounding + FLOOR
        kl = mean_kl(after.log_probs, server.log_probs(after))
        distances.append(_Distance(kl, kl_start, threshold))
    return distances


def _check_unquantized(
    job: Job, llama_cpp: LlamaCpp, found: Fields, start: Evidence, trained: Evidence
) -> list[_Distance]:
    """Shows that only quantisation sets the export apart, and returns the distances without it.

    A coarse type can move a model as far as a faulty conversion does, so no limit on the export's
    own KL could tell the two apart.
    """
    unquantized = unquantized_file(job)
    with serving(llama_cpp, unquantized, _context(trained)) as server:
        distances = _distances(job, server, start, trained)
    for each in distances:
        if not each.passes:
            raise failed(
                "gguf",
                f"is {each.kl:.3g} nats from the trained model even before quantisation, and at "
                f"most {each.threshold:.3g} passes, so llama.cpp computes another model",
            )
    expected = model_settings(llama_cpp, unquantized)
    for name in sorted(expected | found):
        if expected.get(name) != found.get(name):
            problem = f"has {name} = {found.get(name)}, where the model has {expected.get(name)}"
            raise failed("gguf", problem)
    return distances


def _check_rope_bases(job: Job, settings: Fields) -> None:
    """Compares the file's RoPE bases with the config's. Short rows may hardly show a wrong one."""
    config = load_config(job.base, job.plan.start.config_overrides).get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [each for each in (rope, *rope.values()) if isinstance(each, dict)]
    bases = [each["rope_theta"] for each in kinds if each.get("rope_theta")]
    if not bases or any(each.get("rope_type") == "dynamic" for each in kinds):
        return  # The converter folds dynamic scaling into the base.
    for name, value in settings.items():
        if ".rope.freq_base" in name and not any(
            math.isclose(value, b, rel_tol=1e-6) for b in bases
        ):
            wanted = " or ".join(f"{base:g}" for base in bases)
            raise failed("gguf", f"has {name} = {value:g}, where the model has {wanted}")


def _context(trained: Evidence) -> int:
    return max(len(ids) for ids, _ in trained.probe) + _SPARE_CONTEXT


def _notes(job: Job, server: LlamaServer, stops: list[int]) -> Iterator[str]:
    """Yields what a user of llama-server should know. None of it is a fault of plain chat."""
    tokenizer, sample = job.tokenizer, job.plan.training_sample
    with_tools = comparing.accepted(tokenizer, comparing.TOOL_CONVERSATIONS)
    for fault in comparing.template_faults(tokenizer, with_tools, server):
        yield f"If you use tools: llama-server {fault}."
    if ignored := [token for token in job.plan.vocabulary.stop_ids if token not in stops]:
        names = ", ".join(tokenizer.convert_ids_to_tokens(ignored))
        yield f"llama-server does not stop on {names}. Name them in a request's `stop`."
    if is_thinking_off(tokenizer):
        yield (
            "The file's template keeps thinking off, as in training. To switch it in llama-server, "
            "pass --chat-template-file chat_template.jinja."
        )
    if sample.system_prompt:
        yield "The job's system prompt is in the Modelfile. With llama-server, send it yourself."
    if sample.has_images:
        yield (
            f"{model_file(job)} holds only the language model. For images, pass --mmproj "
            f"{PROJECTOR} to llama-server, which loads it. The figures here are measured on text "
            "alone, and llama.cpp resizes images in its own way. The Modelfile is for text only."
        )

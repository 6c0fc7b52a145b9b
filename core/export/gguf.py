"""The `gguf` export: one file for llama.cpp and Ollama, made by llama.cpp's own converter."""

import re
from pathlib import Path

from core.errors import TuneryError
from core.export import gguf_check, gguf_plan, merged
from core.export.entry import ExportFormat, ModelSizes, Usage
from core.export.gguf_files import PROJECTOR, TEMPLATE, model_file, unquantized_file, work_folder
from core.export.llama_cpp.converter import ConversionFailed, convert, link_model, tensor_widths
from core.export.llama_cpp.programs import NEWER_VERSION, LlamaCpp, ProgramFailed
from core.export.llama_cpp.prompting import template_for_llama_cpp, token_overrides
from core.export.llama_cpp.server import threads
from core.export.ollama.modelfile import MODELFILE, modelfile_for
from core.folders import remove
from core.models.config import load_config
from core.models.provenance import Provenance
from core.models.quantization import stored_settings
from core.spec.gguf import GGUF_BITS
from core.spec.job import JobSpec
from core.spec.weights import DTYPE_BYTES
from core.workspace.evidence import PROMPT_POSITIONS
from core.workspace.job import Job

_FILE_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
_FLOAT_BITS = 16
_SMALLEST_BLOCK = 32


def write(job: Job, weights: Path, folder: Path) -> None:
    """Converts the merged model without rounding it, and then quantises that file.

    The check needs the unquantised file too, so it stays in the attempt's folder until then.
    """
    llama_cpp, work = LlamaCpp.find(job.task.access.llama_cpp), work_folder(job)
    remove(work)
    work.mkdir()
    folder.mkdir(parents=True)
    model = job.exports / "merged"
    if "merged" not in (job.spec.exports or []):
        model = work / "merged"
        merged.write(job, weights, model)
    template = template_for_llama_cpp(job.tokenizer)
    link_model(model, work / "linked", template, remote_code=job.base.remote_code)
    options = _quantizing_options(job, model)
    (folder / MODELFILE).write_text(modelfile_for(job).text, encoding="utf-8")
    (folder / TEMPLATE).write_text(job.tokenizer.get_chat_template(), encoding="utf-8")
    if record := Provenance.read(model):
        record.write(folder)
    try:
        _convert(job, llama_cpp, folder)
        remove(work / "merged")
        _quantize(job, llama_cpp, options, folder / model_file(job))
    except (ConversionFailed, ProgramFailed) as error:
        raise TuneryError(
            f"llama.cpp could not write the GGUF file ({error}). The trained weights are safe in "
            f"the job's checkpoints. Export them in another format, or {NEWER_VERSION}.",
            code="export_failed",
            param="exports",
        ) from error


def _convert(job: Job, llama_cpp: LlamaCpp, folder: Path) -> None:
    model = work_folder(job) / "linked"
    options = [f"--outtype={_FILE_TYPES[job.plan.export_dtype]}", f"--model-name={_name(job)}"]
    convert(llama_cpp, model, unquantized_file(job), *options)
    if job.plan.training_sample.has_images:
        convert(llama_cpp, model, folder / PROJECTOR, "--mmproj", *options)


def _quantize(job: Job, llama_cpp: LlamaCpp, options: list[str], file: Path) -> None:
    """Quantises the file. A matrix that is too narrow for any type's blocks stays in float16."""
    source = unquantized_file(job)
    arguments = [str(source), str(file), job.spec.gguf_type, str(threads())]
    try:
        llama_cpp.run("llama-quantize", *options, *arguments)
    except ProgramFailed:  # Reading a file's shapes is slow, and few models have such a matrix.
        widths = tensor_widths(llama_cpp, source)
        narrow = [name for name, width in widths.items() if width % _SMALLEST_BLOCK]
        if not narrow:
            raise
        kept = [part for name in narrow for part in ("--tensor-type", f"^{re.escape(name)}$=f16")]
        llama_cpp.run("llama-quantize", *options, *kept, *arguments)


def _quantizing_options(job: Job, model: Path) -> list[str]:
    options = token_overrides(job.tokenizer, job.plan.vocabulary)
    if stored_settings(load_config(job.own(model), {})).get("quant_method") != "mxfp4":
        return options
    if GGUF_BITS[job.spec.gguf_type] >= _FLOAT_BITS:
        return [*options, "--allow-requantize"]
    return [*options, "--tensor-type", "_exps=mxfp4"]  # These experts have 4 bits already.


def size(spec: JobSpec, sizes: ModelSizes) -> int:
    """Counts the unquantised file, with the larger of its source and the quantised file."""
    assert spec.export_dtype != "auto"
    unquantized = sizes.whole_model(DTYPE_BYTES[spec.export_dtype])
    source = 0 if "merged" in (spec.exports or []) else unquantized
    bits = GGUF_BITS[spec.gguf_type]
    # Embeddings get more bits, and so do matrices whose width does not fit the type's blocks.
    if sizes.shape.hidden % 256:
        bits = max(bits, min(1.5 * bits + 1, GGUF_BITS["Q8_0"]))
    embeddings = 2 * sizes.shape.outputs * sizes.shape.hidden * max(GGUF_BITS["Q8_0"] - bits, 0) / 8
    towers = (sizes.shape.parameters - sizes.shape.text_parameters) * DTYPE_BYTES[spec.export_dtype]
    # What the check compares with is stored twice, and with `keep_best` in each checkpoint too.
    copies = 2 + (spec.training.keep_checkpoints + 3 if spec.training.keep_best else 0)
    evidence = copies * 4 * PROMPT_POSITIONS * sizes.shape.outputs
    return (
        unquantized + towers + evidence + max(source, sizes.whole_model(bits / 8) + int(embeddings))
    )


def usage(job: Job) -> Usage:
    name, sample = _name(job), job.plan.training_sample
    serve = f"llama-server --model {model_file(job)}"
    lines = [
        f"ollama create {name} --file {MODELFILE}",
        f"ollama run {name}",
        "",
        serve + (f" --mmproj {PROJECTOR}" if sample.has_images else ""),
    ]
    if sample.system_prompt:
        lines.insert(-1, f"# Send llama-server the system prompt that is in the {MODELFILE}.")
    summary = f"A GGUF file in {job.spec.gguf_type}, for llama.cpp and Ollama"
    return Usage(summary, "gguf", "\n".join(lines), language="sh")


def _name(job: Job) -> str:
    """Returns a name for the model that Ollama and a shell accept."""
    return "-".join(re.findall("[a-z0-9]+", (job.spec.name or "").lower()[:60])) or job.id


def advice(spec: JobSpec) -> str:
    if GGUF_BITS[spec.gguf_type] < GGUF_BITS["Q8_0"]:
        return "Export the job again with a larger `gguf_quantization`, such as Q8_0."
    return 'Export the job again with "export_dtype": "float32" and "gguf_quantization": "F16".'


FORMAT = ExportFormat(
    write,
    gguf_check.check,
    size,
    usage,
    advice=advice,
    check_start=gguf_plan.check_start,
    try_out=gguf_plan.try_out,
)

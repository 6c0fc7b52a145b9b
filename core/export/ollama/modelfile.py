"""Writes the Modelfile: the template, stop tokens, system prompt and sampling settings."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from transformers import PreTrainedTokenizerBase

from core.data.dialect import ASK, Dialect
from core.data.replies.probing_thinking import read_thinking
from core.export.gguf_files import model_file
from core.export.llama_cpp.prompting import THINKING_SWITCH, is_thinking_off, starts_with_bos
from core.export.ollama.joints import FIRST, CannotFollow, JointReader
from core.export.ollama.template import GoTemplate
from core.export.ollama.tools import ToolParts, tool_parts
from core.models import sources
from core.models.config import load_config
from core.models.writing.configs import GENERATION_CONFIG, Fields, read_json
from core.workspace.job import Job

MODELFILE = "Modelfile"
# For these model types, Ollama ignores a Modelfile's template, and renders with code of its own.
_BUILT_IN = ("gemma4", "nemotron_h")


@dataclass
class Modelfile:
    lines: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # where Ollama will differ from training

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in [*(f"# {n}" for n in self.notes), *self.lines])


def modelfile_for(job: Job) -> Modelfile:
    tokenizer, system = job.tokenizer, job.plan.training_sample.system_prompt
    model_type = load_config(job.base, {}).model_type
    result = prompt_settings(tokenizer, system, model_type)
    result.lines.insert(0, f"FROM ./{model_file(job)}")
    for token in tokenizer.convert_ids_to_tokens(job.plan.vocabulary.stop_ids):
        if _can_be_quoted(token):  # The GGUF file names the stop tokens too.
            result.lines.append(f'PARAMETER stop """{token}"""')
    path = sources.small_files(job.base) / GENERATION_CONFIG
    result.lines += _sampling(read_json(path) if path.is_file() else {})
    return result


def prompt_settings(
    tokenizer: PreTrainedTokenizerBase, system: str | None, model_type: str
) -> Modelfile:
    """Returns the lines that make Ollama write the prompts that the job trained on."""
    result, is_quotable = Modelfile(), bool(system and _can_be_quoted(system))
    if model_type.startswith(_BUILT_IN):
        _use_built_in(result, tokenizer)
        if system and not is_quotable:
            result.notes.append(
                "A Modelfile cannot hold the job's system prompt. Send it yourself."
            )
    else:
        try:
            _translate(result, tokenizer, None if is_quotable else system)
        except CannotFollow:
            result.notes.append(
                "The chat template cannot be translated for Ollama, which will guess one. Use "
                "llama-server."
            )
    if is_quotable:
        result.lines.append(f'SYSTEM """{system}"""')
    return result


def _use_built_in(result: Modelfile, tokenizer: PreTrainedTokenizerBase) -> None:
    if "<|turn>" not in Dialect(tokenizer).probe([ASK], []):
        result.notes.append(
            "For this architecture Ollama uses the publisher's chat format, with thinking on, and "
            "no other template. If the job trained on another, use llama-server."
        )
        return
    # Gemma 4's larger models get an empty block of thought when thinking is off.
    unthinking = Dialect(tokenizer, {THINKING_SWITCH: False}).probe([ASK], [])
    size = "large" if unthinking.endswith("<channel|>") else "small"
    parser = "gemma4-no-thinking" if is_thinking_off(tokenizer) else "gemma4"
    result.lines += [f"RENDERER gemma4-{size}", f"PARSER {parser}"]


def _translate(result: Modelfile, tokenizer: PreTrainedTokenizerBase, system: str | None) -> None:
    dialect, bos = Dialect(tokenizer), tokenizer.bos_token if starts_with_bos(tokenizer) else ""
    reader = JointReader(dialect, bos)
    template, tools = GoTemplate(reader), tool_parts(reader)
    thinking = None if is_thinking_off(tokenizer) else read_thinking(dialect)
    off = JointReader(Dialect(tokenizer, {THINKING_SWITCH: False}), bos).between([FIRST])[1]
    if tools and tools.has_xml_calls:  # Ollama reads these only with a parser of its own.
        thinks = thinking and thinking.split_prompt(template.ending)[1] == "open"
        result.lines.append(f"PARSER {'qwen3.5' if thinks else 'qwen3-coder'}")
    result.lines.append(f'TEMPLATE """{template.text(system, tools, thinking, off)}"""')
    result.notes += _differences(template, tools, dialect)


def _differences(template: GoTemplate, tools: ToolParts | None, dialect: Dialect) -> Iterator[str]:
    if not template.is_exact():
        yield "In Ollama, conversations of several turns are written otherwise than in training."
    if dialect.keeps("system messages") and not template.takes_system:
        yield "Ollama cannot write this template's system prompt. Use llama-server for one."
    if tools:
        yield "If you use tools: Ollama spaces and orders their fields otherwise than training did."
    elif dialect.keeps("tool definitions"):
        yield "If you use tools: Ollama cannot write them as this template does. Use llama-server."


def _sampling(settings: Fields) -> Iterator[str]:
    """Yields the model's own sampling settings. Ollama's defaults would penalise repeats."""
    values = {"temperature": 0, "repeat_penalty": settings.get("repetition_penalty") or 1}
    if settings.get("do_sample"):
        defaults = {"temperature": 1, "top_k": 50, "top_p": 1}  # as in transformers
        values |= {name: settings.get(name) or value for name, value in defaults.items()}
    yield from (f"PARAMETER {name} {value}" for name, value in values.items())


def _can_be_quoted(text: str) -> bool:
    """Whether a Modelfile keeps the text. It has no escapes, and drops unprintable characters."""
    return '"""' not in text and text.replace("\n", "").isprintable() and text[:2] != '""'

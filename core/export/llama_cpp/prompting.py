"""The settings of a GGUF file that make llama.cpp prompt and stop a model as training did."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.dialect import ASK, CALL, PLAIN_REPLY, TOOLS, Dialect
from core.data.template import leading_bos
from core.spec.vocabulary import Vocabulary

THINKING_SWITCH = "enable_thinking"


def is_thinking_off(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the template has a switch for thinking, which is off unless a request sets it."""
    probes = [([ASK], []), ([ASK, PLAIN_REPLY, ASK], []), ([ASK, CALL], TOOLS)]
    default, on = Dialect(tokenizer), Dialect(tokenizer, {THINKING_SWITCH: True})
    return any(default.probe(*probe) != on.probe(*probe) for probe in probes)


def template_for_llama_cpp(tokenizer: PreTrainedTokenizerBase) -> Any:
    """Returns the job's template, or its templates by name, as the GGUF file is to hold them.

    llama-server turns thinking on wherever a template has the switch, and sets `date_string`, which
    transformers does not. The template undoes both, so that its prompts are those of training.
    """
    template = tokenizer.chat_template
    prefix = f"{{% set {THINKING_SWITCH} = false %}}" if is_thinking_off(tokenizer) else ""

    def changed(text: str) -> str:
        return prefix + re.sub(r"\bdate_string\b", "own_date_string", text)

    if isinstance(template, dict):
        return {name: changed(text) for name, text in template.items()}
    return changed(template)


def starts_with_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the job's prompts start with a BOS token, which the runner must then add.

    Some tokenizers call their first turn's opening token BOS. That one stays in the template.
    """
    is_used = leading_bos(tokenizer) is not None or "bos_token" in str(tokenizer.chat_template)
    bos = tokenizer.bos_token
    return bool(bos and is_used and Dialect(tokenizer).probe([ASK], []).startswith(bos))


def token_overrides(tokenizer: PreTrainedTokenizerBase, vocabulary: Vocabulary) -> list[str]:
    """Returns llama-quantize's options that set the file's BOS and stop tokens.

    The converter does not read the stop tokens in generation_config.json. Besides its EOS token,
    a GGUF file has room for two.
    """
    others = [token for token in vocabulary.stop_ids if token != tokenizer.eos_token_id]
    settings = [
        f"add_bos_token=bool:{str(starts_with_bos(tokenizer)).lower()}",
        "add_eos_token=bool:false",
        f"eos_token_id=int:{tokenizer.eos_token_id}",
        *(f"{role}_token_id=int:{n}" for role, n in zip(("eot", "eom"), others, strict=False)),
    ]
    return [part for each in settings for part in ("--override-kv", f"tokenizer.ggml.{each}")]

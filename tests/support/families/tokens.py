"""Small byte-level tokenizers with the special tokens and chat templates of real families."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import trl
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.tiny import CORPUS

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
_ROLE_WORDS = "system user assistant model tool developer analysis final commentary thought\n\n"
_THINK_AND_TOOLS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"


@dataclass(frozen=True)
class Tokens:
    """A family's special tokens. Fields that list several separate them with spaces."""

    special: str
    stops: str
    eos: str
    ordinary: str = ""
    bos: str | None = None
    adds_bos: bool = False
    pad: str | None = None
    tokenizer_class: str = "PreTrainedTokenizerFast"
    named: dict = field(default_factory=dict)  # further roles, which the family's processor reads

    def write(self, folder, template):
        """Writes the tokenizer's files, and returns the id of each token."""
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=440, initial_alphabet=alphabet, show_progress=False
        )
        backend.train_from_iterator([*CORPUS, *[_ROLE_WORDS] * 8], trainer)
        backend.add_special_tokens([AddedToken(t, normalized=False) for t in self.special.split()])
        backend.add_tokens([AddedToken(t, normalized=False) for t in self.ordinary.split()])
        ids = backend.get_vocab()
        if self.adds_bos:
            start = [(self.bos, ids[self.bos])]
            backend.post_processor = processors.TemplateProcessing([self.bos, "$A"], None, start)
        backend.save(str(folder / "tokenizer.json"))
        roles = {"bos_token": self.bos, "eos_token": self.eos, "pad_token": self.pad}
        config = {"tokenizer_class": self.tokenizer_class, "unk_token": None} | roles
        config |= {"extra_special_tokens": self.named} if self.named else {}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
        (folder / "chat_template.jinja").write_bytes((TEMPLATES / f"{template}.jinja").read_bytes())
        return ids


QWEN = Tokens(
    "<|endoftext|> <|im_start|> <|im_end|> <|vision_start|> <|vision_end|> <|image_pad|> "
    "<|video_pad|>",
    stops="<|im_end|> <|endoftext|>",
    eos="<|im_end|>",
    ordinary=_THINK_AND_TOOLS,
    pad="<|endoftext|>",
    tokenizer_class="Qwen2Tokenizer",
)
LLAMA = Tokens(
    "<|begin_of_text|> <|end_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> "
    "<|eot_id|> <|python_tag|>",
    stops="<|end_of_text|> <|eom_id|> <|eot_id|>",
    eos="<|eot_id|>",
    bos="<|begin_of_text|>",
    adds_bos=True,
)
GEMMA3 = Tokens(
    "<pad> <eos> <bos> <unk> <mask> <start_of_turn> <end_of_turn> <start_of_image> "
    "<end_of_image> <image_soft_token>",
    stops="<eos> <end_of_turn>",
    eos="<eos>",
    bos="<bos>",
    adds_bos=True,
    pad="<pad>",
    named={
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
)
GEMMA4 = Tokens(
    "<pad> <eos> <bos> <unk> <mask> <|turn> <turn|> <|channel> <channel|> <|think|> <|tool> "
    '<tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|> <|image> <image|> '
    "<|image|> <|audio> <audio|> <|audio|> <|video|>",
    stops="<eos> <turn|> <|tool_response>",
    eos="<eos>",
    bos="<bos>",
    pad="<pad>",
    named={
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
    },
)
MISTRAL = Tokens(
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [ARGS] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
    stops="</s>",
    eos="</s>",
    bos="<s>",
    adds_bos=True,
    pad="<pad>",
)
HARMONY = Tokens(
    "<|startoftext|> <|endoftext|> <|return|> <|constrain|> <|channel|> <|start|> <|end|> "
    "<|message|> <|call|>",
    stops="<|return|> <|endoftext|> <|call|>",
    eos="<|return|>",
    bos="<|startoftext|>",
    pad="<|endoftext|>",
)
PHI4 = Tokens(
    "<|endoftext|> <|im_start|> <|im_end|> <|im_sep|> <|dummy_85|>",
    stops="<|endoftext|> <|im_end|>",
    eos="<|im_end|>",
    bos="<|endoftext|>",
    pad="<|dummy_85|>",
    tokenizer_class="GPT2Tokenizer",
)
GLM = Tokens(
    "<|endoftext|> [MASK] [gMASK] <sop> <eop> <|system|> <|user|> <|assistant|> <|observation|>",
    stops="<|endoftext|> <|user|> <|observation|>",
    eos="<|endoftext|>",
    ordinary=f"{_THINK_AND_TOOLS} <arg_key> </arg_key> <arg_value> </arg_value>",
    pad="<|endoftext|>",
)
LFM = Tokens(
    "<|pad|> <|startoftext|> <|endoftext|> <|im_start|> <|im_end|>",
    stops="<|im_end|>",
    eos="<|im_end|>",
    ordinary="<|tool_call_start|> <|tool_call_end|> <think> </think>",
    bos="<|startoftext|>",
    adds_bos=True,
    pad="<|pad|>",
)
SMOLLM3 = Tokens(
    "<|begin_of_text|> <|end_of_text|> <|im_start|> <|im_end|>",
    stops="<|im_end|>",
    eos="<|im_end|>",
    ordinary=_THINK_AND_TOOLS,
    pad="<|im_end|>",
)
NEMOTRON = Tokens(
    "<unk> <s> </s> <|im_start|> <|im_end|>",
    stops="</s> <|im_end|>",
    eos="<|im_end|>",
    ordinary=_THINK_AND_TOOLS,
    bos="<s>",
)
R1 = Tokens(
    "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜>",
    stops="<｜end▁of▁sentence｜>",
    eos="<｜end▁of▁sentence｜>",
    ordinary="<｜User｜> <｜Assistant｜> <think> </think>",
    bos="<｜begin▁of▁sentence｜>",
    adds_bos=True,
    pad="<｜end▁of▁sentence｜>",
    tokenizer_class="LlamaTokenizerFast",
)

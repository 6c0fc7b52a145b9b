"""Building conversations, and tokenising them as a job would."""

from pathlib import Path

import trl

from core.data.example import Row
from core.data.shapes import to_examples
from core.data.tokens import Encoded, Encoder
from core.data.vocabulary import fit_vocabulary
from core.spec.job import JobSpec
from tests.support.tiny import make_tokenizer

REAL_TEMPLATES = Path(trl.__file__).parent / "chat_templates"


class Tokens:
    def __init__(self, tokenizer=None, *, max_length=4000, stops=("</s>",), **spec):
        self.tokenizer, self.notes = tokenizer or make_tokenizer(), []
        self.spec = JobSpec.model_validate({"model": "m", "data": {"train": "f"}} | spec)
        stop_ids = self.tokenizer.convert_tokens_to_ids(list(stops))
        self.vocabulary = fit_vocabulary(
            self.tokenizer, self.spec, len(self.tokenizer), stop_ids, self.notes.append
        )
        self.encoder = Encoder(self.tokenizer, self.vocabulary, max_length)

    def encode(self, row):
        [result] = self.encoder.encode(
            list(to_examples([Row(1, row)], self.spec.data, self.notes.append))
        )
        return result

    def sequences(self, row):
        result = self.encode(row)
        assert isinstance(result, Encoded), result
        return [sequence for example in result.examples for sequence in example]

    def text(self, row):
        return "".join(self.tokenizer.decode(sequence.ids) for sequence in self.sequences(row))

    def replies(self, row):
        """Returns, for each run of trained tokens, the ids before it and its own text."""
        found = []
        for sequence in self.sequences(row):
            marks, decode = [False, *sequence.trained, False], self.tokenizer.decode
            edges = [at for at in range(len(marks) - 1) if marks[at] != marks[at + 1]]
            for start, end in zip(edges[::2], edges[1::2], strict=True):
                found.append(
                    (
                        sequence.ids[:start],
                        decode(sequence.ids[:end]).removeprefix(decode(sequence.ids[:start])),
                    )
                )
        return found

    def trained(self, row):
        return [text for _, text in self.replies(row)]

    def inference_ids(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)[
            "input_ids"
        ]


def chat(*contents, system=None):
    turns = [{"role": "system", "content": system}] if system else []
    for index, content in enumerate(contents):
        fields = content if isinstance(content, dict) else {"content": content}
        turns.append({"role": ("user", "assistant")[index % 2], **fields})
    return {"messages": turns}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}

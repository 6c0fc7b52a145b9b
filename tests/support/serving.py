"""Chat in the test's own process, and plain transformers to compare it with."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from core.errors import TuneryError
from core.folders import seal
from core.protocol.chat import Piece, Question, ServingTask, Trained
from core.protocol.tasks import Parent
from core.serving.answering import Answerer
from core.spec.chat import ChatRequest
from tests.support.rig import CPU

ASKED = [{"role": "user", "content": "Say red cat."}]


class Desk:
    """Stands in for a chat process, in the test's own process."""

    def __init__(self, rig):
        task = ServingTask(access=rig.access, jobs_folder=rig.folder / "jobs", devices=[CPU])
        self.answerer = Answerer(task)

    def ask(self, request, model):
        trained = None
        if hasattr(model, "plan"):
            trained, model = as_trained(model), "job-1"
        elif isinstance(model, Trained):
            trained, model = model, "job-1"
        request = request.model_copy(update={"model": str(model)})
        self.answerer.prepare(Question(request=request, trained=trained))
        sent = []
        done = self.answerer.proceed("cpu", sent.append, lambda: True)
        return [piece for piece in sent if isinstance(piece, Piece)], done

    def chat(self, model, **fields):
        """Returns a greedy completion's text and log-probabilities.

        The log-probabilities show differences that the text would hide.
        """
        greedy = {"messages": ASKED, "temperature": 0, "max_tokens": 8, "logprobs": True}
        pieces, _ = self.ask(ChatRequest(model="x", **greedy | fields), model)
        tokens = [token.logprob for piece in pieces for token in piece.logprobs]
        return "".join(piece.text for piece in pieces), tokens

    def refusal(self, model, **fields):
        with pytest.raises(TuneryError) as raised:
            self.chat(model, **fields)
        return raised.value


def as_trained(run, weights=None):
    parent = Parent(id="job-1", weights=weights) if weights else run.as_parent()
    system_prompt = run.plan.spec.data and run.plan.spec.data.system_prompt
    settled = {"vocabulary": run.plan.vocabulary, "dtype": run.plan.dtype}
    return Trained(job_id="job-1", parent=parent, system_prompt=system_prompt, **settled)


def exported(rig, model, rows=None, **spec):
    """Trains and exports a job, without the check and the report, which take longer."""
    run = rig.prepare(model, rows, data={"eval_fraction": 0}, **spec).train().export()
    for name in run.plan.spec.exports:
        seal(run.artifact(name))
    return run


def by_transformers(folder, messages=ASKED):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=8,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    ids = [token for token in ids if token not in model.generation_config.eos_token_id]
    chosen = [logits[0].log_softmax(-1)[id].item() for logits, id in zip(output.logits, ids)]  # noqa: B905
    return tokenizer.decode(ids), pytest.approx(chosen, abs=1e-3)

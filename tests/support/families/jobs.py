"""What the tests of model families share."""

import json

import torch
import transformers
from safetensors.torch import load_file

from core.models.probe import Probe, mean_kl
from core.protocol.chat import Piece, Question, ServingTask, Trained
from core.serving.answering import Answerer
from core.spec.chat import ChatRequest
from core.workspace.evidence import Evidence
from tests.support.rig import CPU
from tests.support.tiny import echo_rows

FEW_ROWS = echo_rows(8)
SHORT = {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-2}


def finished(rig, model, rows=FEW_ROWS, *, training=None, **spec):
    """Plans, trains, exports and checks a short job, without a report."""
    options = {"data": {"eval_fraction": 0}, "training": SHORT | (training or {})}
    run = rig.prepare(model, rows, **options, **spec).train().export().check()
    assert [check.artifact for check in run.report.checks] == run.plan.spec.exports
    return run


def read_json(path):
    return json.loads(path.read_text())


def all_tensors(folder):
    return {k: t for path in folder.glob("model*.safetensors") for k, t in load_file(path).items()}


def as_published(folder, **options):
    """Loads a folder with transformers alone, as the class that its config names."""
    config = read_json(folder / "config.json")
    method = config.get("quantization_config", {}).get("quant_method")
    if method:
        settings = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}
        options["quantization_config"] = settings[method](dequantize=True)
    model_class = getattr(transformers, config["architectures"][0])
    return model_class.from_pretrained(
        folder, **{"dtype": torch.float32, "attn_implementation": "eager"} | options
    )


def share_of_update_missed(run, model):
    """Returns the model's KL from the trained one, as a share of the starting model's."""
    trained = Evidence.load(run.task.attempt_folder / "trained.pt")
    start = mean_kl(trained.log_probs, Evidence.load(run.task.start_evidence).log_probs)
    return mean_kl(trained.log_probs, Probe(trained.probe).log_probs(model)) / start


def chat(rig, model):
    """Returns the log-probabilities of a seeded completion. `model` is a run or a folder."""
    trained = None
    if hasattr(model, "plan"):
        settled = {"vocabulary": model.plan.vocabulary, "dtype": model.plan.dtype}
        trained, model = Trained(job_id="job-1", parent=model.as_parent(), **settled), "job-1"
    messages = [{"role": "user", "content": "Say red cat."}]
    request = ChatRequest(model=str(model), messages=messages, seed=0, max_tokens=4, logprobs=True)
    task = ServingTask(access=rig.access, jobs_folder=rig.folder / "jobs", devices=[CPU])
    answerer, sent = Answerer(task), []
    answerer.prepare(Question(request=request, trained=trained))
    answerer.proceed("cpu", sent.append, lambda: True)
    return [t.logprob for piece in sent if isinstance(piece, Piece) for t in piece.logprobs]

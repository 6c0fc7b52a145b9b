import json
import math
import shutil
import signal
import subprocess

import pytest
from safetensors.torch import save_file

from tests.support.rig import tensors
from tests.support.stack import TUNERY, Stack
from tests.support.tiny import echo_rows, jsonl, make_model

REMOTE_CODE = """
import os
from transformers import LlamaConfig, LlamaForCausalLM

print("remote code sees", dict(os.environ))


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        if config.rms_norm_eps == 1:
            raise ValueError("refused with " + os.environ["HF_TOKEN"])
        super().__init__(config)
"""
# In place of a small GPU: a training pass fits only with recomputation.
GREEDY_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.embed_tokens.register_forward_pre_hook(self._run_out)

    def _run_out(self, module, inputs):
        if module.training and torch.is_grad_enabled() and not self.is_gradient_checkpointing:
            raise torch.OutOfMemoryError("CUDA out of memory.")
"""


def error_of(stack, job_id):
    job = stack.wait(job_id)
    assert job["status"] == "failed"
    assert stack.items(job_id, "events")[-1]["message"] == job["error"]["message"]
    return job["error"]


def test_each_bad_job_fails_with_its_cause_and_the_worker_takes_the_next(service, spec, tiny):
    nan = make_model(service.folder / "nan")
    save_file({k: v * math.nan for k, v in tensors(nan).items()}, nan / "model.safetensors")
    fused = {"model": str(tiny("phi3")), "lora": {"targets": ["q_proj", "o_proj"]}}
    cases = [
        (spec(service, model="nobody/nothing"), "model_not_found", "model", "nobody/nothing"),
        (spec(service, model="/etc"), "path_not_allowed", "model", "TUNERY_MODEL_ROOTS"),
        (spec(service, **fused), "unmatched_module", "lora.targets", "use qkv_proj"),
        (
            spec(service, jsonl(echo_rows(2)) + b'{"prompt": \n'),
            "invalid_row",
            "data.train",
            "line 3",
        ),
        (spec(service, model=str(nan)), "loss_not_finite", "training.learning_rate", "from step 1"),
    ]
    submitted = [service.submit(case[0]) for case in cases]
    good = service.submit(spec(service))
    for job_id, (_, code, param, words) in zip(submitted, cases, strict=True):
        error = error_of(service, job_id)
        assert (error["code"], error["param"]) == (code, param) and words in error["message"]
    service.succeed(good)


def test_a_process_that_keeps_crashing_fails_its_job_and_no_other(embedded, spec):
    crashing = embedded.submit(spec(embedded, training={"max_steps": 10**6}))
    for attempt, number in enumerate([signal.SIGKILL, signal.SIGKILL, signal.SIGSEGV], 1):
        embedded.wait(
            crashing,
            lambda job, n=attempt: (job["attempts"], job["progress"]["stage"]) == (n, "training"),
        )
        [process] = embedded.stage_processes()
        process.send_signal(number)
    error = error_of(embedded, crashing)
    assert error["code"] == "process_crashed" and "SIGSEGV. That makes 3" in error["message"]
    assert not embedded.events(crashing, "out_of_memory")
    embedded.succeed(embedded.submit(spec(embedded)))


@pytest.mark.further
def test_a_full_disk_fails_the_job_and_the_worker_takes_the_next(tmp_path, model_root, spec):
    """All of TUNERY_HOME, database included, is a 16 MB file system that only the service sees."""
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("this user may not mount a file system")
    (tmp_path / "home").mkdir()
    mount = 'mount -t tmpfs -o size=16m tmpfs "$TUNERY_HOME" && exec "$@"'
    command = [*private, "sh", "-c", mount, "sh", *TUNERY]
    with Stack(tmp_path, model_root, command=command, TUNERY_ADMIN_KEY="key") as stack:
        stack.start("serve")
        too_many = {"max_steps": 100, "checkpoint_every": 1, "keep_checkpoints": 100}
        refused = stack.http.post("/plans", json=spec(stack, training=too_many))
        assert (refused.status_code, refused.json()["error"]["code"]) == (422, "disk_full")
        assert stack.http.post("/files", files={"file": bytes(20 * 2**20)}).status_code == 507

        blocker = stack.submit(spec(stack, training={"max_steps": 10**6}))
        stack.wait_for_step(blocker, 1)
        # The first fills the disk at once; the second, a checkpoint at a time.
        planned = [
            stack.submit(spec(stack, training=too_many | {"max_steps": 5}, lora=lora))
            for lora in (None, {})
        ]
        for job_id in planned:
            stack.wait(job_id, lambda job: job["status"] == "queued")
        filler = stack.upload(bytes(int(12.5 * 2**20)))
        stack.post(f"/jobs/{blocker}/cancel")
        assert [error_of(stack, job_id)["code"] for job_id in planned] == ["disk_full"] * 2
        assert stack.http.delete(f"/files/{filler}").status_code == 200
        stack.succeed(stack.submit(spec(stack)))


def _model_with_code(folder, code=REMOTE_CODE):
    make_model(folder)
    (folder / "own.py").write_text(code)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    return str(folder)


def test_remote_code_runs_only_if_listed_and_learns_no_credentials(apart, spec):
    unlisted = apart.submit(spec(apart, model=_model_with_code(apart.folder / "unlisted")))
    assert error_of(apart, unlisted)["code"] == "remote_code_not_allowed"
    assert "remote code sees" not in apart.http.get(f"/jobs/{unlisted}/logs").text

    listed = _model_with_code(apart.folder / "listed")
    job_id = apart.succeed(apart.submit(spec(apart, model=listed)))["id"]
    log = apart.http.get(f"/jobs/{job_id}/logs").text
    assert "'HF_TOKEN': '[hidden]'" in log and "TUNERY_" not in log
    apart.succeed(apart.submit(spec(apart, model=job_id, lora={"r": 2})))

    raising = apart.submit(spec(apart, model=listed, config_overrides={"rms_norm_eps": 1.0}))
    assert "refused with [hidden]" in error_of(apart, raising)["message"]
    written = [*apart.folder.glob("*.log"), *apart.home.glob("jobs/*/job.log")]
    assert not any(apart.environment["HF_TOKEN"] in path.read_text() for path in written)


def test_out_of_memory_is_retried_in_less_to_the_same_losses(embedded, spec):
    greedy = _model_with_code(embedded.folder / "greedy", GREEDY_CODE)
    training = {"batch_size": 2}
    job, roomy = (
        embedded.succeed(embedded.submit(spec(embedded, training=training, **model)))
        for model in ({"model": greedy}, {})
    )
    longest = job["plan"]["lengths"]["max"]
    assert [event["data"] for event in embedded.events(job["id"], "out_of_memory")] == [
        {"alone": False, "micro_batch_tokens": longest},
        {"alone": False, "activation_checkpointing": True},
    ]
    assert job["spec"]["training"]["micro_batch_tokens"] == longest
    losses = [[m["loss"] for m in embedded.items(j["id"], "metrics")] for j in (job, roomy)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)

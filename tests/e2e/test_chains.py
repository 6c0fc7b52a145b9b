"""Each chain in examples/chains, through the real service, on a tiny model of its architecture."""

import json
from pathlib import Path

import pytest
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.submit_chain import submit_chain
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model, make_tokenizer, pair_rows

pytestmark = [pytest.mark.further, pytest.mark.xdist_group("chains")]
CHAINS = Path(__file__).parents[2] / "examples" / "chains"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"
SUMS = [
    {"question": row["prompt"], "answer": f"#### {3 + n % 2}"}
    for n, row in enumerate(echo_rows(60))
]
TRANSCRIPTS = [
    {
        side: f"\n\nHuman: {row['prompt']}\n\nAssistant: {row[side]}"
        for side in ("chosen", "rejected")
    }
    for row in pair_rows(60)
]
QUICK = {"max_steps": 12, "batch_size": 8, "learning_rate": 5e-3}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("chains"), HF_HUB_OFFLINE="1") as stack:
        yield stack.start("serve")


def submit(stack, name, model, rows):
    """The example as it stands, but for the model, the rows and the length of training."""
    chain, file_id = json.loads((CHAINS / name).read_text()), stack.upload(jsonl(rows))
    for spec in chain.values():
        spec["model"] = spec["model"] if spec["model"].startswith("$") else str(model)
        spec["data"]["train"] = file_id
        spec["training"] = spec.get("training", {}) | QUICK
        if "graders" in spec.get("algorithm", ""):
            spec["algorithm"]["max_new_tokens"] = 16
            spec["training"] |= {"max_steps": 3, "learning_rate": 1e-3}
    return submit_chain(stack.client(), chain)


def base_model(stack, family):
    tokenizer = make_tokenizer(template=None)
    return make_model(stack.folder / family, family, tokenizer=tokenizer, stops=["</s>"])


def test_every_example_is_run_here():
    source = Path(__file__).read_text()
    assert all(f'"{path.name}"' in source for path in CHAINS.iterdir())


def test_sft_then_dpo(stack):
    ids = submit(stack, "sft_dpo.json", base_model(stack, "llama"), pair_rows(100))
    stack.succeed(ids["dpo"])
    assert stack.items(ids["dpo"], "metrics")[0]["loss"] == pytest.approx(0.6931, abs=1e-4)
    assert stack.get(f"/jobs/{ids['dpo']}/report")["verdict"] == "better"


def test_phi3_sft_then_grpo_then_merged(stack):
    template = (TEMPLATES / "phi3.jinja").read_text()
    model = make_model(stack.folder / "phi3", "phi3", tokenizer=make_tokenizer(template=template))
    ids = submit(stack, "phi3_sft_grpo.json", teach(stack, model, SUMS), SUMS)
    job = stack.succeed(ids["grpo"])
    assert job["plan"]["grader_preview"][0]["scores"] == {"numeric": 1}
    assert job["spec"]["lora"]["targets"][0] == "qkv_proj"
    merged = stack.artifact_path(ids["grpo"], "merged")
    tokenizer = AutoTokenizer.from_pretrained(merged)
    messages = [{"role": "user", "content": "Say red cat."}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = AutoModelForCausalLM.from_pretrained(merged).generate(**inputs, max_new_tokens=20)
    assert tokenizer.decode(output[0]).endswith(("#### 3<|end|>", "#### 4<|end|>"))


def teach(stack, model, rows):
    """A random model never gives a gradable answer, where the real one does."""
    training = {"max_steps": 30, "learning_rate": 1e-2}
    spec = {"model": str(model), "data": {"train": stack.upload(jsonl(rows))}, "lora": None}
    return stack.artifact_path(
        stack.succeed(stack.submit(spec | {"training": training}))["id"], "merged"
    )


def test_grpo_in_four_bits_on_a_thinking_model(stack):
    tokenizer = make_tokenizer(
        bos=False,
        template=(TEMPLATES / "qwen3_thinking_2507.jinja").read_text(),
        markers=["<|im_start|>", "<|im_end|>", "<think>", "</think>"],
    )
    model = make_model(stack.folder / "qwen", "qwen", tokenizer=tokenizer, stops=["<|im_end|>"])
    thoughts = [row | {"answer": f"<think>9</think>{row['answer'][-1]}"} for row in SUMS]
    ids = submit(stack, "qwen3_thinking_grpo_4bit.json", teach(stack, model, thoughts), SUMS)
    assert stack.succeed(ids["grpo"])["spec"]["quantization"]["method"] == "nf4"
    samples = stack.get(f"/jobs/{ids['grpo']}/samples")["data"]
    best = max(samples, key=lambda sample: sample["reward"])
    assert best["scores"] == {"numeric": 1, "think_format": 1} and best["reward"] == 1.2
    assert "</think>" in best["completion"] and "<think>" not in best["completion"]


def test_mistral_sft_then_reward_model_then_ppo(stack):
    ids = submit(stack, "mistral_reward_ppo.json", base_model(stack, "mistral"), TRANSCRIPTS)
    waiting = stack.wait(ids["ppo"], lambda job: job["status"] != "validating")
    assert waiting["status"] == "waiting" and waiting["plan"]["start"]["is_provisional"]
    job = stack.succeed(ids["ppo"])
    assert job["plan"]["reward_models"]["reward_model"]["parent"] == ids["reward"]
    assert stack.items(ids["ppo"], "metrics")[0]["kl"] == pytest.approx(0, abs=1e-9)

    sample = stack.get(f"/jobs/{ids['ppo']}/samples")["data"][0]
    trial = {"graders": [{"type": "reward_model", "model": ids["reward"]}]}
    trial |= {"prompt": sample["prompt"], "completion": sample["completion"]}
    tried = stack.post("/graders/try", json=trial)
    assert tried["reward"] == pytest.approx(sample["reward"], abs=1e-4)
    card = (stack.artifact_path(ids["ppo"], "merged") / "README.md").read_text()
    assert f"{ids['sft']} (sft, step 12) → this job (ppo)" in card and ids["reward"] in card
    for needed in ("sft", "reward"):
        assert stack.http.delete(f"/jobs/{ids[needed]}").status_code == 409

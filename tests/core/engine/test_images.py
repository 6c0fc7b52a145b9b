"""Both training paths and the sampler give plain transformers' results on rows with images."""

import pytest
import torch

from core.algorithms.sft import sft_loss
from core.data.token_file import read_tokens
from core.engine import attention, vision
from core.engine.batches import collate
from core.engine.images import placed
from core.engine.paths import FastPath, StockPath
from core.engine.sampler import Sampling, sample
from core.learner import Learner, LearnerSettings, OptimizerSettings
from core.workspace.job import Job
from tests.support.exactness import assert_same_gradients
from tests.support.image_jobs import PlainModel
from tests.support.images import asking, drawn
from tests.support.rig import further

RED, BLUE, TALL = drawn("red", (128, 96)), drawn("blue", (128, 96)), drawn("green", (64, 160))
# The first two rows share an image. The third has the first one's tokens, with another image.
ROWS = [
    ([RED, "Which colour?"], "red"),
    ([RED, "Which shape?"], "a box"),
    ([BLUE, "Which colour?"], "red"),
    (["Say hello."], "hello"),
    ([TALL, RED, "Which is taller?"], "the first"),
]
FAMILIES = ["qwen3.5", *map(further, ["gemma4-31b", "gemma4-e2b", "ministral3-bf16", "qwen3-vl"])]


def planned(rig, folder):
    rows = [{"messages": [asking(*p), {"role": "assistant", "content": c}]} for p, c in ROWS]
    job = Job(rig.prepare(folder, rows, dtype="float32", data={"eval_fraction": 0}).task)
    return job, list(read_tokens(job.task.prepared)["train"])


def shaken(model):
    """Moves the weights away from their start, at which attention hardly matters."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def plain_loss(plain, examples):
    """Returns transformers' own loss, as a mean over the trained tokens of all rows."""
    total = 0
    for (parts, _), example in zip(ROWS, examples, strict=True):
        inputs, ids = plain.inputs(parts, asks=False), torch.tensor(example["input_ids"])
        asked, trained = inputs["input_ids"].shape[1], torch.tensor(example["trained"])
        assert inputs["input_ids"].equal(ids[:, :asked])
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if (types := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = torch.nn.functional.pad(types, (0, ids.shape[1] - asked))
        total += plain.model(**inputs, labels=ids.where(trained, -100)).loss * trained.sum()
    return total / sum(sum(example["trained"][0]) for example in examples)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_gradients_and_samples_equal_plain_transformers(rig, published, family):
    job, examples = planned(rig, published(family))
    plain, model = PlainModel(published(family)), shaken(job.load())
    shaken(plain.model)
    loss = plain_loss(plain, examples)
    loss.backward()
    wanted = {name: p.grad for name, p in plain.model.named_parameters() if p.grad is not None}
    assert any(wanted[name].any() for name in wanted if "vis" in name)

    learner = Learner(model, OptimizerSettings(1e-3), LearnerSettings(reads_images=True))
    batch = collate(examples, job.tokenizer.pad_token_id, job.read_image)
    for path in (StockPath(), FastPath(attention.SDPA), FastPath(attention.EAGER)):
        learner.passes.path = path
        learner.forward_backward(batch, lambda *pair: sft_loss(None, *pair), mean_over="tokens")
        assert learner.metrics.take_means()["loss"] == pytest.approx(loss.item(), rel=1e-5)
        found = {name: p.grad for name, p in model.named_parameters() if name in wanted}
        assert_same_gradients(found, wanted)
        model.zero_grad()
    assert path.last_tree.image_of.max() + 1 == 4  # of the five images, two are one prefix
    assert_samples_as_plain(model.eval(), plain, job, examples)


@torch.no_grad()
def assert_samples_as_plain(model, plain, job, examples):
    inputs = [plain.inputs(parts) for parts, _ in ROWS]
    prompts = [each["input_ids"][0].tolist() for each in inputs]
    images = [placed(example["images"][0], job.read_image) for example in examples]
    slot, seeds = model.config.image_token_id, [(row,) for row in range(len(ROWS))]
    greedy = Sampling(3, [], str, temperature=0, banned_ids=[slot])
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True, "suppress_tokens": [slot]}
    wanted = [plain.model.generate(**each, **options).logits for each in inputs]
    for prefill_tokens in (2048, 5):  # all prompts in one pass, and each in pieces
        completions = sample(model, prompts, seeds, greedy, prefill_tokens, images=images)
        for completion, logits in zip(completions, wanted, strict=True):
            theirs = torch.cat(logits).log_softmax(dim=1)[range(3), completion.ids]
            assert completion.log_probs == pytest.approx(theirs.tolist(), abs=1e-4)


@pytest.mark.further
def test_kept_features_are_bounded_and_dropped_if_the_tower_changes(rig, published, monkeypatch):
    job, examples = planned(rig, published("qwen3.5"))
    model, reads = job.load(), []

    def read(key):
        reads.append(key)
        return job.read_image(key)

    def reads_for(*rows):
        reads.clear()
        for row in rows:
            images = [placed(examples[row]["images"][0], read)]
            banned = Sampling(1, [], str, banned_ids=list(range(1, 512)))
            [one] = sample(model, examples[row]["input_ids"], [(0,)], banned, 512, images=images)
            assert one.ids == [0]
        return len(reads)

    vision.keep_features(model)
    assert reads_for(0, 2, 0) == 2
    vision.keep_features(model)
    assert reads_for(0) == 0
    with torch.no_grad():
        next(model.model.visual.parameters()).mul_(2)
    vision.keep_features(model)
    monkeypatch.setattr(vision, "MOST_KEPT_BYTES", 1)
    assert reads_for(0, 0, 2, 0) == 3


def test_a_row_with_images_is_never_run_without_them():
    example = {"input_ids": [[1, 2]], "trained": [[False, True]]}
    assert "images" not in collate([example | {"images": [[]]}], 0)
    with pytest.raises(ValueError, match="has images"):
        collate([example | {"images": [[{"key": "a", "start": 0, "end": 1}]]}], 0)

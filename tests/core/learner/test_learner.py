"""The learner on its own: a model, batches and a loss function, with no job."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from core.engine.batches import collate, trained_mask
from core.engine.sampler import Sampling
from core.errors import TuneryError
from core.learner import Learner, LearnerSettings, Loss, OptimizerSettings, ReferencePolicy

EXAMPLES = [
    {"input_ids": [ids], "trained": [[at > 1 for at in range(len(ids))]]}
    for ids in ([20, 21, 22, 23, 24, 25], [30, 31, 32], [40, 41, 42, 43])
]
BATCH = collate(EXAMPLES, pad_id=0)


def cross_entropy(batch, outputs):
    return Loss(-outputs.log_probs[trained_mask(batch)].mean())


def train(learner, steps):
    metrics = []
    for _ in range(steps):
        learner.forward_backward(BATCH, cross_entropy, mean_over="tokens")
        metrics.append(learner.optim_step() | learner.metrics.take_means())
    return metrics


def test_a_ten_line_loop_trains_samples_and_saves(tiny, tmp_path):
    learner = Learner(AutoModelForCausalLM.from_pretrained(tiny()), OptimizerSettings(1e-2))
    for _ in range(20):
        learner.forward_backward(BATCH, cross_entropy, mean_over="tokens")
        learner.optim_step()
    greedy = Sampling(4, [], AutoTokenizer.from_pretrained(tiny()).decode, temperature=0)
    [completion] = learner.sample([[20, 21]], [(0,)], greedy)
    learner.save(tmp_path)

    assert completion.ids == [22, 23, 24, 25]
    assert learner.log_probs(BATCH)[0, 2:].tolist() == pytest.approx(completion.log_probs, abs=1e-4)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert saved(torch.tensor([[30, 31]])).logits[0, -1].argmax() == 32


@pytest.mark.parametrize("micro_batch_tokens", [1, 100])
def test_the_loss_and_gradient_are_the_models_own_however_the_batch_is_cut(
    tiny, micro_batch_tokens
):
    model, plain = (AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
    settings = LearnerSettings(micro_batch_tokens=micro_batch_tokens)
    learner = Learner(model, OptimizerSettings(1e-2), settings)
    learner.forward_backward(BATCH, cross_entropy, mean_over="tokens")
    loss = plain(**{name: BATCH[name] for name in ("input_ids", "attention_mask", "labels")}).loss
    loss.backward()
    assert learner.metrics.take_means() == {"loss": pytest.approx(loss.item())}
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor"])
def test_a_loaded_learner_goes_on_exactly(tiny, tmp_path, optimizer):
    """GPT-2 has dropout, so the random generators must be restored too."""
    settings = OptimizerSettings(1e-2, steps=4, schedule="linear", optimizer=optimizer)
    first = Learner(AutoModelForCausalLM.from_pretrained(tiny("gpt2")), settings)
    train(first, 2)
    first.save(tmp_path)
    expected = train(first, 2)
    second = Learner(AutoModelForCausalLM.from_pretrained(tmp_path), settings)
    second.load(tmp_path)
    assert train(second, 2) == expected
    assert [step["learning_rate"] for step in expected] == [5e-3, 2.5e-3]


def test_the_reference_policy_stays_as_the_model_started(tiny):
    lora = LoraConfig(target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), lora)
    learner = Learner(model, OptimizerSettings(1e-2))
    reference, start = ReferencePolicy(learner), learner.log_probs(BATCH)
    train(learner, 2)
    assert torch.equal(reference.log_probs(BATCH), start)
    assert learner.log_probs(BATCH).sum() > start.sum() + 1


def test_an_adapter_on_the_output_head_is_refused(tiny):
    lora = LoraConfig(target_modules=["lm_head"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), lora)
    with pytest.raises(TuneryError, match="output head would not train"):
        Learner(model, OptimizerSettings(1e-2))

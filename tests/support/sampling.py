"""Prompts for the sampler's tests, and checks that run on a CPU and on real and simulated GPUs."""

import warnings

import torch
from transformers import AutoConfig

from core.engine.sampler import Sampling, sample
from core.models.heads import model_class

# These include equal prompts that are not neighbours, a prompt longer than any tiny model's window,
# and a prompt of a single token.
PROMPTS = [[5, 40, 41], list(range(50, 90)), [5, 40, 41], [9], [5, 40, 41], *[[*range(20, 33)]] * 2]
SEEDS = [(7, row) for row in range(len(PROMPTS))]
UNEQUAL = Sampling(24, list(range(0, 340, 16)), str, temperature=0.7)


def load(folder, device="cpu", dtype=torch.float32, **options):
    loader = model_class("tokens", AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=dtype, **options).to(device).eval()


@torch.no_grad()
def gap_from_forward_pass(model, prompts, completions, temperature):
    """Returns the largest difference of a log-probability from that of the model's own pass."""
    gaps = []
    for prompt, one in zip(prompts, completions, strict=True):
        ids = torch.tensor([prompt + one.ids], device=model.device)
        logits = model(input_ids=ids).logits[0, len(prompt) - 1 : -1].float().cpu()
        expected = (logits / temperature).log_softmax(-1)[range(len(one.ids)), one.ids]
        gaps.append((expected - torch.tensor(one.log_probs)).abs())
    return float(torch.cat(gaps).max())


def sample_on_gpu(folder, dtype=torch.float32, prepare=None):
    """Returns the gap from the forward pass, the notices, and how many steps ran in Python."""
    model, notices, passes = load(folder, "cuda", dtype), [], []
    if prepare:
        prepare(model)
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        found = sample(model, PROMPTS, SEEDS, UNEQUAL, 32, at_once=3, notify=notices.append)
    return gap_from_forward_pass(model, PROMPTS, found, UNEQUAL.temperature), notices, len(passes)


def syncs_of_ten_more_tokens(folder):
    model = load(folder, "cuda")

    def syncs(tokens):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            sample(model, PROMPTS, SEEDS, Sampling(tokens, [], str, top_p=0.9), 1000)
            torch.cuda.set_sync_debug_mode(0)
        return sum("called a synchronizing" in str(each.message) for each in caught)

    syncs(2)  # The probe runs once.
    return syncs(15) - syncs(5)


def read_a_value_in_each_step(model):
    def read(_, inputs, output):
        output.sum().item()

    model.get_input_embeddings().register_forward_hook(read)


def change_what_a_capture_records(model):
    """Simulates a kernel that behaves differently in a CUDA graph than it does eagerly."""

    def change(_, inputs, output):
        return output * 0.5 if torch.cuda.is_current_stream_capturing() else output

    model.get_output_embeddings().register_forward_hook(change)

"""Checks that a model can be trained correctly, and that training has changed it."""

import torch

from core.engine.batches import collate, trained_mask
from core.errors import TuneryError, unsupported
from core.learner import Learner
from core.models.probe import Probe, mean_kl
from core.models.unmasking import logits_at
from core.spec.diffusion import Denoiser
from core.workspace.evidence import Evidence
from core.workspace.job import Job


@torch.no_grad()
def check_head(learner: Learner, probe: Probe, start: Evidence) -> None:
    """Refuses an architecture whose outputs in training would be wrong.

    A `score` head needs no check, since training reads the model's own output.
    """
    if learner.settings.head == "tokens":
        _check_fused_head(learner, probe, start.log_probs)
    if probe.on_image and start.on_image:
        _check_reads_images(learner, probe.on_image, start.on_image.log_probs)
    if learner.settings.denoiser:
        _check_reads_both_ways(learner, probe, learner.settings.denoiser)


def check_model_changed(job: Job, trained: Evidence) -> None:
    """Fails a job whose trained model gives NaN, or gives exactly what it gave at the start."""
    if not trained.log_probs.isfinite().all():
        raise diverged(f"after step {job.plan.steps}, the last")
    start = Evidence.load(job.start_evidence)
    pairs = [(trained, start), (trained.on_image, start.on_image)]
    if not any(mean_kl(new.log_probs, old.log_probs) for new, old in pairs if new and old):
        raise TuneryError(
            "Training did not change the model at all. Raise training.learning_rate or the number "
            "of steps, shorten the warm-up, and check lora.targets.",
            code="nothing_trained",
        )


def diverged(when: str) -> TuneryError:
    return TuneryError(
        f"The loss or its gradient was NaN or infinite {when}. Lower training.learning_rate; in "
        "float16, use bfloat16 or float32; if it began at step 1, check the model's weights.",
        code="loss_not_finite",
        param="training.learning_rate",
    )


def _check_fused_head(learner: Learner, probe: Probe, own_log_probs: torch.Tensor) -> None:
    """TRL's fused head applies the output layer itself, and would miss a step before that layer."""
    fused, plain = (losses.mean() for losses in _losses(learner, probe, own_log_probs))
    if (fused - plain).abs() > 0.05 * (1 + plain):
        raise unsupported(
            "model",
            f"TRL's loss ({fused:.3f}) differs from that of the model's own output "
            f"({plain:.3f}), so this architecture would train wrongly. Choose another model.",
        )


def _check_reads_images(learner: Learner, probe: Probe, own_log_probs: torch.Tensor) -> None:
    """Training hands the model an image's features. Its own forward pass was given the pixels."""
    ours, plain = _losses(learner, probe, own_log_probs)
    if (gap := (ours - plain).abs().mean()) > 0.05 * (1 + plain.mean()):
        raise unsupported(
            "model",
            f"After an image, the log-probabilities in training differ by {gap:.3f} from those of "
            "the model's own forward pass, so it would train wrongly. Choose another model.",
        )


def _losses(
    learner: Learner, probe: Probe, own_log_probs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the losses of the first sequence's probed tokens: training's, and the model's."""
    ids, positions = probe.sequences[0]
    tempered = (own_log_probs[: len(positions)] / learner.settings.temperature).log_softmax(dim=-1)
    plain = -tempered[range(len(positions)), [ids[at + 1] for at in positions]]
    batch = collate([probe.as_example(learner.model)], 0, probe.read_image)  # one row: no padding
    log_probs = learner.forward(learner.passes.to_device(batch)).log_probs.cpu()
    return -log_probs[trained_mask(batch)], plain


def _check_reads_both_ways(learner: Learner, probe: Probe, denoiser: Denoiser) -> None:
    """Some decoders keep a causal mask of their own, whatever their config says."""
    device = learner.settings.device
    rows = [[*probe.sequences[0][0][:2], last] for last in (denoiser.mask_id, denoiser.stop_ids[0])]
    # Attention takes another code path when there is padding, so both are tried.
    for attended in ([1, 1, 1], [1, 1, 1, 0]):
        mask = torch.tensor([attended], device=device)
        second = torch.arange(len(attended), device=device)[None] == 1
        padded = [torch.tensor([(row * 2)[: len(attended)]], device=device) for row in rows]
        with learner.passes.autocast():
            logits = [
                logits_at(learner.model, ids, mask, second, denoiser.shift_logits) for ids in padded
            ]
        if torch.equal(*logits):
            raise unsupported(
                "model",
                "This architecture's attention stays causal, so it cannot learn to fill "
                "masks. Choose a model such as a Llama, Qwen, Gemma or ModernBERT.",
            )

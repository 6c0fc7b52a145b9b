import pytest
import torch
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.olmo2.modeling_olmo2 import Olmo2RMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm, Qwen3_5RMSNormGated

from core.engine.norms import faster_norm


@pytest.mark.parametrize("has_zero_scale", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", [Qwen3RMSNorm, Gemma3RMSNorm, Qwen3_5RMSNorm])
def test_a_frozen_norm_has_its_own_outputs_and_gradients(kind, dtype, has_zero_scale):
    torch.manual_seed(0)
    norm = kind(48, eps=1e-2).requires_grad_(False)
    zero = float(norm.weight[0]) - 1
    norm.weight.normal_()
    if has_zero_scale:
        norm.weight[3] = zero
    norm.to(dtype)
    sizes = torch.tensor([0, 1e-3, 1, 3e4])[:, None]
    inputs = (torch.randn(2, 4, 48) * sizes).to(dtype).requires_grad_()
    pull, found = torch.randn_like(inputs), []
    for forward in (faster_norm(norm), norm):
        outputs = forward(inputs)
        found.append(torch.stack([outputs, *torch.autograd.grad(outputs, inputs, pull)]))
    ours, theirs = found
    assert ours.dtype == dtype
    tolerance = 1e-6 if dtype == torch.float32 else 1e-2
    assert ((ours - theirs).norm(dim=-1) <= tolerance * theirs.norm(dim=-1)).all()
    with torch.no_grad():
        assert faster_norm(norm)(inputs).equal(theirs[0]) and ours[0].equal(theirs[0])


def test_a_norm_with_other_code_is_left_alone():
    for norm in (Olmo2RMSNorm(8), Qwen3_5RMSNormGated(8), torch.nn.LayerNorm(8)):
        assert faster_norm(norm) is None

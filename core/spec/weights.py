"""The sections of a job spec that shape the model: LoRA and quantisation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from core.spec.base import SpecSection

Dtype = Literal["bfloat16", "float16", "float32"]
Attention = Literal["eager", "sdpa", "flash_attention_2"]
DTYPE_BYTES: dict[Dtype, int] = {"bfloat16": 2, "float16": 2, "float32": 4}

Name = Annotated[str, Field(min_length=1, max_length=300)]
Targets = Annotated[
    Annotated[Literal["all-linear"], Tag("<all>")]
    | Annotated[list[Name], Field(min_length=1), Tag("<names>")],
    Discriminator(
        lambda given: "<names>" if isinstance(given, list) else given == "all-linear" and "<all>",
        custom_error_type="invalid_targets",
        custom_error_message='Give "all-linear" or a list of names, such as ["q_proj", "v_proj"].',
    ),
]


class LoraSpec(SpecSection):
    """A low-rank adapter (LoRA)."""

    r: int = Field(16, ge=1, le=4096)
    """The rank."""
    alpha: float = Field(32, gt=0)
    """The update is scaled by alpha / r."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which of the model's biases also train."""
    targets: Targets = "all-linear"
    """The modules to adapt, by full name or by the last part of it. Every name must match a module.
    `all-linear` is the language model's linear layers, without its output head, its routers and any
    vision or audio tower."""
    experts: Literal["auto"] | Annotated[int, Field(ge=0, le=4096)] = "auto"
    """In a mixture of experts, the adapter's rank on each routed expert. 0 leaves the experts
    frozen. If `targets` covers them, `auto` is `r` divided by the number of experts that a token
    uses."""
    modules_to_save: list[Name] = []
    """Modules that are trained in full and saved with the adapter, such as `embed_tokens`."""
    rslora: bool = False
    """Rank-stabilised LoRA: scale by alpha / sqrt(r)."""
    dora: bool = False
    """DoRA: also learn each output's magnitude."""


class FourBit(SpecSection):
    """4-bit base weights through bitsandbytes (QLoRA)."""

    method: Literal["nf4", "fp4"]
    """The 4-bit number format."""
    double_quant: bool = True
    """Also quantise the scales, which saves 0.4 bits per weight."""
    skip_modules: list[Name] = []
    """Linear layers to leave unquantised. The output head and any vision or audio tower are never
    quantised."""
    experts: Literal["auto"] | bool = "auto"
    """Whether the routed experts of a mixture of experts are quantised too. `auto` does so, unless
    the job starts from an adapter that was trained on unquantised experts."""


class EightBit(SpecSection):
    """8-bit base weights through bitsandbytes (LLM.int8)."""

    method: Literal["int8"]
    """The number format."""
    outlier_threshold: float = Field(6.0, ge=0)
    """Activations above this stay in 16 bits."""
    skip_modules: list[Name] = []
    """Linear layers to leave unquantised. The output head and any vision or audio tower are never
    quantised."""


def _expand_method(given: Any) -> Any:
    return {"method": given} if isinstance(given, str) else given


_Options = Annotated[FourBit | EightBit, Field(discriminator="method")]
Quantization = Annotated[
    _Options,
    BeforeValidator(
        _expand_method, json_schema_input_type=Literal["nf4", "fp4", "int8"] | _Options
    ),
]

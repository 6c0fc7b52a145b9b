"""The `algorithm` section of a job spec: one config per algorithm, told apart by `name`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from core.spec.base import Section


class Sft(Section):
    """Supervised fine-tuning: cross-entropy on the replies."""

    name: Literal["sft"]
    """The algorithm."""

    lora_learning_rate: ClassVar[float] = 2e-4
    full_learning_rate: ClassVar[float] = 2e-5


class Merge(Section):
    """No training: merge the adapter that `model` names into its base, and check the result."""

    name: Literal["merge"]
    """The algorithm."""


def _expand_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


_Config = Annotated[Sft | Merge, Field(discriminator="name")]
Algorithm = Annotated[
    _Config, BeforeValidator(_expand_name, json_schema_input_type=Literal["sft", "merge"] | _Config)
]

"""The `algorithm` section of a job spec: one config per algorithm, told apart by `name`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from core.spec.base import Section
from core.spec.diffusion import Diffusion
from core.spec.objective import Objective
from core.spec.preferences import Dpo, Kto, Reward
from core.spec.reinforcement import Grpo, Ppo, Rloo


class Sft(Objective):
    """Supervised fine-tuning: cross-entropy on the replies."""

    name: Literal["sft"]
    """The algorithm."""

    data_kind = "replies"
    allows_dropout = True
    lora_learning_rate = 2e-4
    full_learning_rate = 2e-5


class Merge(Section):
    """No training: merge the adapter that `model` names into its base, and check the result."""

    name: Literal["merge"]
    """The algorithm."""


def _expand_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


_Config = Annotated[
    Sft | Dpo | Kto | Reward | Grpo | Rloo | Ppo | Diffusion | Merge, Field(discriminator="name")
]
_NeedsNoSettings = Literal["sft", "dpo", "kto", "reward", "diffusion", "merge"]
Algorithm = Annotated[
    _Config, BeforeValidator(_expand_name, json_schema_input_type=_NeedsNoSettings | _Config)
]

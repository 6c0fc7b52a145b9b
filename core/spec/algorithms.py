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
    """No training: merge the adapter that `model` names into its base, or export a checkpoint of
    all weights, and check the result."""

    name: Literal["merge"]
    """The algorithm."""


def _expand_name(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


_Trains = Sft | Dpo | Kto | Reward | Grpo | Rloo | Ppo | Diffusion
_TrainsWithNoSettings = Literal["sft", "dpo", "kto", "reward", "diffusion"]
_Objective = Annotated[_Trains, Field(discriminator="name")]


class Evaluate(Section):
    """No training: compare `model` with a baseline on the rows of `data.eval`, for the report."""

    name: Literal["evaluate"]
    """The algorithm."""
    baseline: str | None = Field(None, min_length=1, max_length=1000)
    """Any model, adapter, job or checkpoint. Null is what the job in `model` started from; for an
    adapter made elsewhere, its base; and for a plain model, itself."""
    objective: (
        Annotated[
            _Objective,
            BeforeValidator(
                _expand_name, json_schema_input_type=_TrainsWithNoSettings | _Objective
            ),
        ]
        | None
    ) = None
    """Measure as a job of this algorithm would. Null goes by the model and the rows' shape."""


_Config = Annotated[_Trains | Merge | Evaluate, Field(discriminator="name")]
_NeedsNoSettings = Literal[_TrainsWithNoSettings, "merge", "evaluate"]
Algorithm = Annotated[
    _Config, BeforeValidator(_expand_name, json_schema_input_type=_NeedsNoSettings | _Config)
]

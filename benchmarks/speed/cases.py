"""The rows of the benchmark's table. Slow rows time few steps, so that a CPU can run them all."""

from dataclasses import dataclass, field
from typing import Any

HYBRID_SHAPE = "qwen3.5-150m"
_GRPO = {"name": "grpo", "graders": ["similarity"], "group_size": 8, "beta": 0.04}
_SHORT_GRPO, _LONG_GRPO = _GRPO | {"max_new_tokens": 32}, _GRPO | {"max_new_tokens": 256}


@dataclass(frozen=True)
class Case:
    title: str
    algorithm: dict[str, Any]
    batch_size: int  # rows, pairs or prompts in a step
    timed_steps: int
    dtype: str | None = None  # None is float32 on a CPU, and the plan's choice on a GPU
    is_hybrid: bool = False
    has_example: bool = False  # whether each prompt starts with a worked example
    micro_batches: list[int] = field(default_factory=lambda: [1, 2, 4])  # that TRL tries on a CPU

    @property
    def sequences(self) -> int:
        """Returns what TRL counts in a step, and cuts into micro-batches."""
        return self.batch_size * self.algorithm.get("group_size", 1)


CASES = {
    "sft": Case("SFT", {"name": "sft"}, 8, timed_steps=3),
    "sft-bfloat16": Case("SFT in bfloat16", {"name": "sft"}, 8, timed_steps=3, dtype="bfloat16"),
    "dpo": Case("DPO", {"name": "dpo"}, 4, timed_steps=2),
    "grpo": Case(
        "GRPO, 32 new tokens",
        _SHORT_GRPO,
        1,
        timed_steps=2,
        has_example=True,
        micro_batches=[2, 4, 8],
    ),
    "grpo-long": Case("GRPO, 4 prompts x 8, up to 256 new tokens", _LONG_GRPO, 4, timed_steps=1),
    "hybrid-dpo": Case("DPO, hybrid model", {"name": "dpo"}, 4, timed_steps=1, is_hybrid=True),
    "hybrid-grpo": Case(
        "GRPO, 32 new tokens, hybrid model",
        _SHORT_GRPO,
        1,
        timed_steps=1,
        is_hybrid=True,
        has_example=True,
    ),
}

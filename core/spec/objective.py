"""What the config of every algorithm that trains has in common."""

from typing import ClassVar, Literal

from core.spec.base import Section

# What an algorithm needs of a row: replies to imitate, two replies in order (scored as replies, or
# as whole conversations), one reply with its label, or a prompt to answer.
DataKind = Literal["replies", "pairs", "conversation_pairs", "labelled", "prompts"]


class Objective(Section):
    name: str

    data_kind: ClassVar[DataKind]
    allows_dropout: ClassVar[bool] = False  # it would make two passes that are compared differ
    lora_learning_rate: ClassVar[float]
    full_learning_rate: ClassVar[float]

    @property
    def rows_together(self) -> int:
        """How many sequences must share a forward pass."""
        return 2 if self.data_kind in ("pairs", "conversation_pairs") else 1


class Anchored(Objective):
    """An algorithm that measures the model against a frozen reference."""

    reference: Literal["parent", "base"] = "parent"
    """The reference policy: the model that the job starts from, or the bare base of its chain."""
    beta: float

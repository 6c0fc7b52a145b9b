"""The types in which a GGUF export can store its weights."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

# The types that need no importance matrix, with the most bits that each takes for a weight.
GGUF_BITS = {
    "Q2_K": 3.4,
    "Q3_K_S": 3.8,
    "Q3_K_M": 4.2,
    "Q3_K_L": 4.6,
    "IQ4_XS": 4.6,
    "IQ4_NL": 4.8,
    "Q4_0": 4.8,
    "Q4_1": 5.2,
    "Q4_K_S": 4.8,
    "Q4_K_M": 5.1,
    "Q5_0": 5.7,
    "Q5_1": 6.2,
    "Q5_K_S": 5.7,
    "Q5_K_M": 5.9,
    "Q6_K": 6.7,
    "Q8_0": 8.6,
    "BF16": 16.1,
    "F16": 16.1,
    "F32": 32.0,
}


def _in_capitals(given: Any) -> Any:
    return given.upper() if isinstance(given, str) else given


GgufQuantization = Annotated[
    Literal[
        "Q8_0",
        "Q6_K",
        "Q5_K_M",
        "Q5_K_S",
        "Q5_1",
        "Q5_0",
        "Q4_K_M",
        "Q4_K_S",
        "Q4_1",
        "Q4_0",
        "IQ4_NL",
        "IQ4_XS",
        "Q3_K_L",
        "Q3_K_M",
        "Q3_K_S",
        "Q2_K",
        "BF16",
        "F16",
        "F32",
    ],
    BeforeValidator(_in_capitals),
]

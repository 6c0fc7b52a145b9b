"""A short text on many subjects, whose loss shows whether a model has forgotten plain language."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.template import leading_bos
from core.data.tokens import tokenize

# A change here makes the figures of new reports incomparable with those of old ones.
PASSAGES = [
    "Water expands as it freezes, so ice floats and a lake freezes from the top down. Fish spend "
    "the winter in the liquid below.",
    "She missed the last train, walked home along the canal in the rain, and found that her "
    "neighbour had left soup on the step.",
    "Printing with movable type made books cheap. Within fifty years there were presses in most of "
    "the large towns of Europe.",
    "Soften the onions in butter over a low heat, stir in the rice, and add the stock a little at "
    "a time until it is absorbed.",
    "When a central bank raises interest rates, borrowing costs more, people spend less, and "
    "prices tend to rise more slowly.",
    "A rectangle is 12 metres long and 5 metres wide. Its area is 60 square metres, and its "
    "diagonal is 13 metres long.",
    "def mean(values):\n    if not values:\n        raise ValueError('no values')\n"
    "    return sum(values) / len(values)",
    "The heart has four chambers. Its right side sends blood to the lungs, and its left side sends "
    "it to the rest of the body.",
    '"Are you coming to the match on Saturday?" he asked. "Only if it stays dry," she said, "and '
    'only if you drive."',
    "The tenant must give one month's notice in writing. The deposit is returned within 30 days, "
    "less the cost of any damage.",
    "The Nile flows north through Sudan and Egypt to the Mediterranean Sea. Most Egyptians live "
    "within a few miles of it.",
    "Le marché ouvre à huit heures. On y trouve du pain, du fromage et des légumes, et il ferme "
    "un peu après midi.",
]


def general_examples(tokenizer: PreTrainedTokenizerBase, max_length: int) -> list[dict[str, Any]]:
    """Returns each passage as an example. No template is applied, and no EOS token is scored."""
    bos = leading_bos(tokenizer)
    opening = [] if bos is None else [bos]
    sequences = [(opening + ids)[:max_length] for ids in tokenize(tokenizer, PASSAGES)]
    return [
        {"input_ids": [ids], "trained": [[at > 0 for at in range(len(ids))]]} for ids in sequences
    ]

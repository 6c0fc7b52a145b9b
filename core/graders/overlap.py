"""How much two lists of words overlap, from 0 to 1: ROUGE, BLEU, GLEU and METEOR."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from rapidfuzz.distance import Indel

Words = list[str]
# NLTK takes synonyms from WordNet, which would have to be downloaded.
_NO_SYNONYMS = SimpleNamespace(synsets=lambda _: [])


def _rouge(size: int, words: Words, wanted: Words) -> float:
    ours, theirs = (
        Counter(zip(*(side[at:] for at in range(size)), strict=False)) for side in (words, wanted)
    )
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total() or 1)


# NLTK is slow to import, and few jobs need it.
def _bleu(words: Words, wanted: Words) -> float:
    from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu

    # Smoothing is usual for one sentence. Without it, a completion with no matching 4-gram scores
    # 0.
    orders = min(len(words), 4)
    return sentence_bleu([wanted], words, [1 / orders] * orders, SmoothingFunction().method3)


def _gleu(words: Words, wanted: Words) -> float:
    from nltk.translate.gleu_score import sentence_gleu

    return sentence_gleu([wanted], words)


def _meteor(words: Words, wanted: Words) -> float:
    from nltk.translate.meteor_score import single_meteor_score

    return single_meteor_score(wanted, words, preprocess=str, wordnet=_NO_SYNONYMS)


OVERLAPS: dict[str, Callable[[Words, Words], float]] = {
    **{f"rouge_{size}": partial(_rouge, size) for size in range(1, 6)},
    "rouge_l": Indel.normalized_similarity,
    "bleu": _bleu,
    "gleu": _gleu,
    "meteor": _meteor,
}

"""The column names that detection knows, in order of precedence."""

import re
import unicodedata
from functools import lru_cache


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Returns a name without case, spaces or punctuation: `System Prompt` is `system_prompt`."""
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name).casefold()))
    return letters or name


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Splits a name into lower-case words: `toolUseId` and `tool_use_id` give the same three."""
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def folded(spelled: str) -> tuple[str, ...]:
    """Folds each of the names in a text, which are separated by spaces."""
    return tuple(fold(name) for name in spelled.split())


SYNONYMS = {
    "messages": folded("messages conversations conversation chat dialog dialogue turns contents"),
    "prompt": folded(
        "instruction prompt question query problem instructions prompts questions user human "
        "user_message user_prompt user_input request input inputs input_text source_text src q"
    ),
    "completion": folded(
        "completion response output answer reply assistant assistant_message assistant_response "
        "target solution outputs targets output_text target_text expected_output tgt a"
    ),
    "text": folded("text document content body"),
    "system": folded("system system_prompt system_message system_instruction"),
    "input": folded("input context"),
    "history": folded("history"),
    "tools": folded("tools functions tool_config"),
    "chosen": folded(
        "chosen chosen_response response_chosen preferred_output preferred preferred_response "
        "chosen_messages"
    ),
    "rejected": folded(
        "rejected rejected_response response_rejected non_preferred_output non_preferred "
        "dispreferred non_preferred_response rejected_messages"
    ),
    "ranked": folded("ranked ranked_responses ranked_replies ranked_completions ranked_outputs"),
    "label": folded("label kto_tag"),
    "images": folded("images image"),
}

# These are the prompt only when the row also has a completion column.
PROMPTS_BESIDE_A_REPLY = folded("text context source")

# Beside one of these, `input` is an addition to the prompt and not the prompt itself.
CLEAR_PROMPTS = folded("instruction prompt question query problem")
# These are a ranking only when their items have a score or a rank, as in Gemini's format.
RANKED_IF_SCORED = folded("completions responses candidates")

# Beside a `text` column, these suggest a task to learn, not a corpus. Columns of class names come
# before columns of class numbers.
ANSWERS_TO_A_TEXT = folded(
    "label_text label_name label labels category categories class intent sentiment emotion topic "
    "tag tags summary translation rating stars"
)
# A column with one of these words in its name says where a document is from, or how long it is.
ABOUT_A_DOCUMENT = frozenset(
    folded(
        "source src origin title author meta metadata lang language license licence split subset "
        "set dataset domain dump file filename path name page chapter section year count length "
        "len size tokens words score"
    )
)

# A column with one of these words in its name probably holds the completion's reasoning.
REASONING_WORDS = frozenset(folded("reasoning thinking thought thoughts cot rationale"))

KNOWN = frozenset(name for names in SYNONYMS.values() for name in names if len(name) > 1)

_BOOKKEEPING = frozenset(
    folded(
        "created updated time datetime split column_1 unnamed_0 index_level_0 parallel_tool_calls "
        "schema_version object cache_control"
    )
)
_BOOKKEEPING_ENDINGS = frozenset(
    folded("id ids idx index uid uuid guid hash url timestamp date at signature")
)


def is_bookkeeping(name: str) -> bool:
    """Whether a name is that of an id, a timestamp or the like. The plan lists those briefly."""
    return fold(name) in _BOOKKEEPING or not _BOOKKEEPING_ENDINGS.isdisjoint(words(name)[-1:])


def find(name: str, columns: list[str]) -> str | None:
    """Returns the column called `name`, or else the first whose folded name is the same."""
    if name in columns:
        return name
    return next((column for column in columns if fold(column) == fold(name)), None)

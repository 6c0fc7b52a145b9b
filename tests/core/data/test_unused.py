"""Whatever a row holds reaches the tokens or a grader, or the plan names it."""

import copy
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.data.usage_report import MOST_PATHS
from core.errors import TuneryError
from tests.support.conversations import REAL_TEMPLATES
from tests.support.rows import CHAT, WEATHER, assistant, one, seeded, system, tool, user
from tests.support.vendor_rows import ANTHROPIC, BEDROCK, GEMINI, LLAMA_FACTORY, RESPONSES, call

GRPO = {"name": "grpo", "graders": ["numeric"], "max_new_tokens": 8}
RETRY = [user("Capital of Peru?"), assistant("Cusco."), user("Again."), assistant("Lima.")]
PASSAGE = {"passage": "The shed holds 3 rakes.", "question": "How many?", "answer": "3"}


@pytest.fixture
def plan(rig, tiny):
    def make(*rows, data=None, **spec):
        data = {"eval_fraction": 0.0} | (data or {})
        return rig.plan(tiny(), list(rows), data=data, training={"max_length": 500}, **spec)

    return make


def unused(plan):
    """The count of each path, all of which the warnings must name as well."""
    assert all(repr(piece.path) in "".join(plan.warnings) for piece in plan.unused)
    return {piece.path: piece.rows for piece in plan.unused}


def shown(plan):
    return "".join(span.text for span in plan.preview[0].spans)


def trained(plan):
    return [span.text.removesuffix("<|end|>") for span in plan.preview[0].spans if span.trained]


def setting_in(text):
    """The first setting that a message offers, as part of a spec."""
    name, rest = re.search(r'set "(\w+)": (.*)', text).groups()
    return {name: json.JSONDecoder().raw_decode(rest)[0]}


@pytest.mark.parametrize(
    ("row", "column", "spec"),
    [
        (PASSAGE, "passage", {"algorithm": GRPO}),
        ({"question": "Which?", "choices": ["red"], "answer": 0}, "choices", {"algorithm": GRPO}),
        ({"instruction": "Translate.", "source": "Katzen", "target": "cats"}, "source", {}),
        (
            {"instruction": "Say", "input": "cat", "language": "Dutch", "output": "x"},
            "language",
            {},
        ),
        ({"messages": CHAT, "persona": "A pirate"}, "persona", {}),
        ({"prompt": "Hi", "chosen": "a", "rejected": "b", "doc": "Z"}, "doc", {"algorithm": "dpo"}),
    ],
)
def test_an_unused_column_is_named_with_a_setting_that_uses_it(plan, row, column, spec):
    before = plan(row, row | {column: None}, row, **spec)
    assert unused(before) == {column: 2} and not before.unused[0].is_bookkeeping
    value = row[column] if isinstance(row[column], str) else json.dumps(row[column])
    after = plan(row, data=setting_in(before.unused[0].fix), **spec)
    assert value not in shown(before) and value in shown(after) and not after.unused


def test_what_a_grader_reads_is_used(plan):
    by_column = [{"type": "contains", "reference": "{passage}"}]
    assert unused(plan(PASSAGE, algorithm=GRPO | {"graders": by_column})) == {"answer": 1}
    assert unused(plan(PASSAGE, algorithm=GRPO | {"graders": ["exact", *by_column]})) == {}
    rows, half = [PASSAGE, PASSAGE | {"question": "So?"}], {"eval_fraction": 0.5}
    assert unused(plan(*rows, data=half, evaluation={"graders": by_column})) == {}


def test_the_rest_of_a_column_that_graders_read_in_part_is_named(plan):
    row = {"prompt": "How many?", "extra": {"truth": {"n": 3, "unit": "kg"}, "passage": "Three."}}
    graders = [{"type": "numeric", "reference": "{extra.truth.n}"}]
    made = plan(row, algorithm=GRPO | {"graders": graders})
    assert unused(made) == {"extra.truth.unit": 1, "extra.passage": 1}


def test_a_plug_in_may_read_any_column_but_the_model_still_lacks_it(plan, rig):
    (rig.folder / "mine.py").write_text("def grade(answer):\n    return 1\n")
    made = plan(PASSAGE, algorithm=GRPO | {"graders": [{"type": "python", "plugin": "mine"}]})
    assert unused(made) == {"passage": 1} and "plug-in" in made.unused[0].reason


def test_a_column_of_reasoning_is_trained_once_it_is_named(plan):
    row, mapping = {"Q": "2+2?", "Complex_CoT": "Add.", "R": "4"}, {"completion": "R"}
    data = setting_in(plan(row, data={"columns": mapping}).unused[0].fix)
    made = plan(row, data=data, chat_template="chatml")
    assert trained(made) == ["<think>\nAdd.\n</think>\n\n4<|im_end|>"] and not made.unused
    with pytest.raises(TuneryError, match="reasoning of its own"):
        plan(row | {"R": "<think>Hm</think>4"}, data=data, chat_template="chatml")
    with pytest.raises(TuneryError, match="several replies"):
        pair = {"prompt": "Hi", "chosen": "a", "rejected": "b", "why": "Hm"}
        plan(pair, data={"columns": {"reasoning": "why"}})


def test_ids_and_timestamps_share_one_line_and_copies_are_not_named(plan):
    turns = [user("Hi", createdAt=5), assistant("Hello", message_id="m")]
    made = plan({"id": 7, "timestamp": 1, "prompt": "Hi", "messages": turns})
    assert set(unused(made)) == {"id", "timestamp", "messages[].createdAt", "messages[].message_id"}
    assert len([warning for warning in made.warnings if "not used" in warning.lower()]) == 1


@pytest.mark.parametrize(
    ("row", "spec", "paths"),
    [
        ({"messages": [user("Ann here", name="Ann"), CHAT[1]]}, {}, ["messages[].name"]),
        ({"messages": [system("S", tools=json.dumps([WEATHER])), *CHAT]}, {}, ["messages[].tools"]),
        ({"messages": [user("Hi", train=True), CHAT[1]]}, {}, ["messages[].train"]),
        ({"messages": [*CHAT, user("Thanks")]}, {}, ["messages[]"]),
        (
            {
                "messages": json.dumps(
                    [user([{"text": "Hi", "doc": "Z"}]), assistant("x", mood="y")]
                )
            },
            {},
            ["messages[].content[].doc", "messages[].mood"],
        ),
        (
            {"input": {"messages": CHAT[:1], "seed": 1}, "chosen": "a", "rejected": "b"},
            {},
            ["input.seed", "rejected"],
        ),
        ({"messages": CHAT, "rejected_response": "b"}, {}, ["rejected_response"]),
        ({"prompt": "Hi", "ranked": ["a", "b", "c"]}, {"algorithm": "kto"}, ["ranked[]"]),
        ({"prompt": "Hi", "ranked": ["a", "b", "c"]}, {"algorithm": "reward"}, []),
        ({"prompt": "Hi", "chosen": "1", "rejected": "2"}, {"algorithm": GRPO}, ["rejected"]),
        (
            {"prompt": [user("Hi", name="Ann")], "answer": "1"},
            {"algorithm": GRPO},
            ["prompt[].name"],
        ),
        (
            {
                "prompt": [*RETRY[:2], user("Hi")],
                "chosen": [user("Q: Hi"), assistant("a")],
                "rejected": [user("Q: Hi"), assistant("b")],
            },
            {"algorithm": "dpo"},
            ["prompt[]"],
        ),
        ({"text": "A cat.", "source": "web"}, {}, ["source"]),
    ],
)
def test_a_piece_that_is_lost_at_any_step_is_named_by_its_path(plan, row, spec, paths):
    assert unused(plan(row, **spec)) == dict.fromkeys(paths, 1)


def test_what_the_template_writes_is_not_named(plan):
    template = (
        "{% for m in messages %}{{ m.name or m.role }}: {{ m.content }}{{ m.tools }}</s>"
        "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    row = {"messages": [system("S", tools=[WEATHER]), user("Hi", name="Ann"), CHAT[1]]}
    made = plan(row, chat_template=template)
    assert "Ann: Hi" in shown(made) and json.dumps([WEATHER]) in shown(made) and not made.unused


@pytest.mark.parametrize(
    ("earlier", "path"),
    [
        (assistant("Cusco.", thinking="Hm"), "messages[].thinking"),
        (assistant("<think>\nHm\n</think>\n\nCusco."), "messages[].content"),
    ],
)
def test_earlier_reasoning_is_named_only_where_no_sequence_holds_it(plan, earlier, path):
    row = {"messages": [RETRY[0], earlier, *RETRY[2:]]}
    qwen = {"chat_template": (REAL_TEMPLATES / "qwen3.jinja").read_text()}
    last = {"train_on": "last_turn"}
    dropped = plan(row, data=last, **qwen)
    assert "Hm" not in shown(dropped) and unused(dropped) == {path: 1}
    for kept in (plan(row, **qwen), plan(row, data=last, chat_template="chatml")):
        assert "Hm" in shown(kept) and not kept.unused


def test_keys_of_a_tool_that_the_template_skips_are_named(plan):
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}"
        "{% for name, p in t.function.parameters.properties.items() %}{{ name }}{{ p.description }}"
        "{% endfor %}{% endfor %}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    )
    properties = {"city": {"type": "string", "description": "Where", "enum": ["Oslo"]}}
    tools = [{"name": "weather", "parameters": {"type": "object", "properties": properties}}]
    row = {"messages": CHAT, "tools": tools}
    assert unused(plan(row, chat_template=template)) == {"tools[].parameters.properties.*.enum": 1}
    assert not plan(row, chat_template="chatml").unused


def objects_in(value):
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)
    elif isinstance(value, dict):
        yield value
        for held in value.values():
            yield from objects_in(held)


@seeded
@given(st.sampled_from([RESPONSES, GEMINI, BEDROCK, ANTHROPIC, LLAMA_FACTORY]), st.data())
def test_property_a_key_added_to_any_object_is_kept_or_named(sound, data):
    row = copy.deepcopy(sound)
    data.draw(st.sampled_from(list(objects_in(row))))["novel"] = "QQ"
    example = one(row)
    is_kept = "QQ" in json.dumps([example.messages, example.tools])
    assert [piece.path[-1] for piece in example.unused] == ([] if is_kept else ["novel"])


def test_keys_that_all_differ_make_a_report_of_bounded_size(plan):
    made = plan(*({"messages": CHAT, f"key{n}": "x"} for n in range(MOST_PATHS + 5)))
    assert (len(made.unused), sum(piece.rows for piece in made.unused)) == (
        MOST_PATHS + 1,
        MOST_PATHS + 5,
    )
    assert len("".join(made.warnings)) < 2000


def test_a_masked_turn_is_context(plan):
    turns = [turn | {"masked": turn is not RETRY[-1]} for turn in RETRY]
    made = plan({"messages": turns})
    assert "Cusco." in shown(made) and trained(made) == ["Lima."] and not made.unused


def test_replies_inside_a_prompt_get_a_warning_whose_setting_trains_the_last_turn(plan):
    row = {"prompt": RETRY[:3], "completion": RETRY[3:]}
    made = plan(row)
    [warning] = [warning for warning in made.warnings if "prompt holds turns" in warning]
    assert trained(made) == ["Cusco.", "Lima."]
    for same in (row, {"messages": RETRY}):
        last = plan(same, data=setting_in(warning))
        assert trained(last) == ["Lima."] and shown(last) == shown(made)
        assert warning not in last.warnings
    with pytest.raises(TuneryError, match="documents, which have no turns"):
        plan({"text": "A cat."}, data=setting_in(warning))


def test_the_last_turn_is_the_whole_completion():
    steps = [assistant("", tool_calls=[call("Oslo")]), tool("Sun"), assistant("Sunny.")]
    messages = one({"prompt": RETRY[:3], "completion": steps}, train_on="last_turn").messages
    assert [message.get("weight") for message in messages] == [None, 0, None, None, None, None]


def test_null_arguments_get_a_warning_unless_a_schema_settles_them(plan):
    padded = {"name": "weather", "arguments": {"city": "Oslo", "days": None}}
    row = {"messages": [CHAT[0], assistant(None, tool_calls=[padded])]}
    for given_row, has_null in ((row, True), (row | {"tools": [WEATHER]}, False)):
        made = plan(given_row, chat_template="chatml")
        assert ("null" in trained(made)[0]) == has_null
        assert any("null arguments" in warning for warning in made.warnings) == has_null


def test_a_prefill_is_refused_in_rl_and_does_not_become_the_reference(plan):
    row = {"prompt": [user("1+1?"), assistant("In 3 steps.")], "ground_truth": "2"}
    with pytest.raises(TuneryError, match="line 1: Its prompt ends with an assistant") as refusal:
        plan(row, algorithm=GRPO)
    row["prompt"][1] = assistant("2")
    made = plan(row, algorithm=GRPO, data=setting_in(refusal.value.message))
    assert made.grader_preview[0].answer == "2"


def test_a_rejected_response_makes_a_pair_only_for_an_algorithm_that_takes_pairs(plan):
    row = {"messages": RETRY, "rejected_response": "Quito."}
    assert trained(plan(row, {"messages": CHAT})) == ["Cusco.", "Lima."]
    pair = plan(row, **setting_in(plan(row).unused[0].fix))
    assert [(each.side, each.spans[-1].text) for each in pair.preview] == [
        ("chosen", "Lima.<|end|>"),
        ("rejected", "Quito.<|end|>"),
    ]


def test_a_folder_of_text_files_says_that_each_line_is_a_document(rig, tiny):
    folder = rig.folder / "books"
    folder.mkdir()
    for name in ("a.txt", "b.txt"):
        (folder / name).write_text(f"The file {name}\nhas two lines.\n")
    source = {"train": {"hub": str(folder)}}
    made = rig.plan(tiny(), data=source)
    [warning] = [warning for warning in made.warnings if "Each line" in warning]
    whole = rig.plan(tiny(), data=source | setting_in(warning))
    assert (made.rows.read, whole.rows.read) == (4, 2) and warning not in whole.warnings

"""Pairs, labels and prompts as the plan makes them for each algorithm."""

import pytest
from pydantic import ValidationError
from transformers import AutoTokenizer

from core.data.token_file import read_tokens
from core.errors import TuneryError
from core.spec.job import JobSpec
from tests.support.tiny import echo_rows, pair_rows

NO_SPLIT = {"eval_fraction": 0.0}
GRPO = {"name": "grpo", "graders": ["exact"], "max_new_tokens": 8}


def texts(row):
    return ["".join(span.text for span in row.spans if span.trained == kind) for kind in (0, 1)]


def reasons(plan):
    return {rejection.reason.partition(".")[0]: rejection.lines for rejection in plan.rejections}


def transcript(*turns):
    return "".join(f"\n\n{('Human', 'Assistant')[n % 2]}: {turn}" for n, turn in enumerate(turns))


def test_transcripts_part_at_a_turn_and_each_side_rebuilds_its_input(rig, tiny):
    rows = [
        {
            "chosen": transcript("Hi", "Hello", "Sing", "The birds sing"),
            "rejected": transcript("Hi", "Hello", "Sing", "The bird sleeps"),
        },
        {
            "chosen": transcript("Hi", "red", "More", "blue"),
            "rejected": transcript("Hi", "cat"),
        },
        {
            "chosen": transcript("Hi", "a", "This", "b"),
            "rejected": transcript("Hi", "a", "That", "b"),
        },
    ]
    data = NO_SPLIT | {"on_bad_row": "skip"}
    plan = rig.plan(tiny(), rows, algorithm="dpo", data=data, chat_template="plain")
    prompt = "<s>User: Hi\n\nAssistant: Hello</s>\n\nUser: Sing\n\nAssistant:"
    assert [(row.side, *texts(row)) for row in plan.preview] == [
        ("chosen", prompt, " The birds sing</s>"),
        ("rejected", prompt, " The bird sleeps</s>"),
        ("chosen", "<s>User: Hi\n\nAssistant:\n\nUser: More\n\nAssistant:", " red</s> blue</s>"),
        ("rejected", "<s>User: Hi\n\nAssistant:", " cat</s>"),
    ]
    [(reason, lines)] = reasons(plan).items()
    assert lines == [3] and "part or end at turn 3" in reason


@pytest.mark.parametrize("algorithm", ["dpo", "kto", "reward"])
def test_both_sides_fit_with_the_same_prompt_and_equal_pairs_are_left_out(rig, tiny, algorithm):
    long = " today" * 40
    rows = [
        {"prompt": "Say red.", "chosen": "red", "rejected": "cat" + long},
        {"prompt": "Say red.", "chosen": "red", "rejected": "red"},
        {"prompt": "Say red.", "chosen": long + " red", "rejected": long + " cat"},
        {"prompt": long, "chosen": "red", "rejected": "cat"},
    ]
    run = rig.prepare(tiny(), rows, algorithm=algorithm, data=NO_SPLIT, training={"max_length": 20})
    assert reasons(run.plan) == {
        "Its sides are equal, so it shows no preference": [2],
        "Its sides are equal as far as training": [3],
        "No reply token fits within training": [4],
    }
    examples = read_tokens(run.task.prepared)["train"]
    better, worse = (ids for example in examples for ids in example["input_ids"])
    start = examples[0]["trained"][0].index(True)
    assert len(better) < len(worse) == 20 and better[:start] == worse[:start]
    assert (run.plan.rows.read, run.plan.rows.used, run.plan.truncation.rows) == (4, 1, 3)


@pytest.mark.parametrize("algorithm, examples", [("dpo", 6), ("reward", 6), ("kto", 2)])
def test_a_ranking_gives_its_pairs_and_they_stay_on_one_side(rig, tiny, algorithm, examples):
    rows = [{"prompt": r["prompt"], "ranked": ["red", "blue", "cat", "dog"]} for r in echo_rows(10)]
    counts = rig.plan(tiny(), rows, algorithm=algorithm).rows
    assert (counts.train, counts.eval, counts.eval_overlap) == (9 * examples, examples, 0)


def test_a_reward_model_trains_on_the_ids_that_its_users_will_give_it(rig, tiny):
    run = rig.prepare(tiny(), pair_rows(1), algorithm="reward", data=NO_SPLIT)
    [row], tokenizer = pair_rows(1), AutoTokenizer.from_pretrained(tiny())
    messages = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": "red"}]
    chosen = read_tokens(run.task.prepared)["train"][0]["input_ids"][0]
    assert chosen == tokenizer.apply_chat_template(messages)["input_ids"]


def test_kto_counts_its_labels_and_warns_when_they_are_lopsided(rig, tiny):
    rows = [row | {"label": n < 2} for n, row in enumerate(echo_rows(10))]
    plan = rig.plan(tiny(), rows, algorithm="kto", data=NO_SPLIT)
    assert plan.rows.labelled_bad == 8
    assert [row.side for row in plan.preview] == ["good"] * 2 + ["bad"] * 3
    assert any("desirable_weight of 4 would" in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    "algorithm, rows, words",
    [
        ("dpo", echo_rows(), "dpo needs pairs.*`prompt_completion`"),
        (
            "reward",
            [row | {"label": True} for row in echo_rows()],
            "reward needs pairs.*`labelled`",
        ),
        ("kto", [{"prompt": "Hi"}], "kto needs replies with a good or bad"),
        (GRPO, [{"text": "A cat."}], "grpo needs prompts.*`text`"),
    ],
)
def test_data_of_the_wrong_shape_is_named_even_when_bad_rows_are_skipped(
    rig, tiny, algorithm, rows, words
):
    with pytest.raises(TuneryError, match=words) as refusal:
        rig.plan(tiny(), rows, algorithm=algorithm, data={"on_bad_row": "skip"})
    assert (refusal.value.code, refusal.value.param) == ("wrong_shape", "data.train")


def test_rl_hides_the_rows_reply_and_leaves_room_for_the_answer(rig, tiny):
    rows = [
        {"prompt": "Say red.", "completion": "bird"},
        {"prompt": " cat" * 20, "completion": "x"},
    ]
    plan = rig.plan(tiny(), rows, algorithm=GRPO, data=NO_SPLIT, training={"max_length": 30})
    assert texts(plan.preview[0]) == ["<s><|user|>\nSay red.<|end|>\n<|assistant|>\n", ""]
    assert [*reasons(plan).values()] == [[2]] and "max_new_tokens" in plan.rejections[0].reason
    assert (plan.grader_preview[0].answer, plan.grader_preview[0].scores) == ("bird", {"exact": 1})
    assert rig.plan(tiny(), rows, algorithm=GRPO).spec.training.max_length == 1024 + 8
    with pytest.raises(TuneryError, match="must together fit in 256 tokens"):
        rig.plan(tiny("gpt2"), rows, algorithm=GRPO | {"max_new_tokens": 256})


def test_every_row_is_checked_for_what_the_graders_need(rig, tiny):
    rows = [{"prompt": f"Say {n}.", "target": "many" if n == 30 else n} for n in range(40)]
    numeric = GRPO | {"graders": [{"type": "numeric", "reference": "{target}"}]}
    with pytest.raises(TuneryError, match="line 31: The grader 'numeric' cannot use it"):
        rig.plan(tiny(), rows, algorithm=numeric, data={"columns": {"completion": ""}})
    with pytest.raises(TuneryError, match="line 1: The grader 'exact' cannot use it"):
        rig.plan(tiny(), [{"prompt": "Hi"}], algorithm=GRPO)


@pytest.mark.parametrize(
    "algorithm, rows, words",
    [
        (GRPO | {"minibatches": 3}, 8, "does not divide into 3 minibatches of whole groups"),
        (GRPO | {"group_size": 1}, 8, "greater than or equal to 2"),
        (GRPO | {"name": "ppo"}, 1, "nothing to be compared with"),
        (GRPO | {"reference": "base", "beta": 0.0}, 8, "no reference runs"),
        ("grpo", 8, "required. Give at least one grader"),
        ("kto", 1, "Use 2 or more"),
        ({"name": "dpo", "label_smoothing": 0.1}, 8, "would ignore it"),
        ({"name": "dpo", "loss_type": "exo_pair"}, 8, "above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_spec(algorithm, rows, words):
    spec = {"model": "m", "data": {"train": "f"}, "training": {"batch_size": rows}}
    with pytest.raises(ValidationError, match=words):
        JobSpec.model_validate(spec | {"algorithm": algorithm})


def test_graders_can_read_a_column_that_also_plays_a_role(rig, tiny):
    rows = [{"x": "red", "answer": "cat", "hint": "dog"}]
    grader = {"type": "regex", "pattern": "{x}|{answer}|{hint}"}
    data = NO_SPLIT | {"prompt_template": "Say {x}."}
    plan = rig.plan(tiny(), rows, algorithm=GRPO | {"graders": [grader]}, data=data)
    assert plan.grader_preview[0].scores == {"regex": 1}
    assert not [warning for warning in plan.warnings if "hint" in warning]

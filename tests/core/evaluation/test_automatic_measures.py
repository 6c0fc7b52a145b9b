import json

import pytest

from core.data.measured import PROMPTS, read_measured
from core.evaluation.automatic import add_automatic
from core.evaluation.held_out import compare_macro_f1
from core.graders import Answer
from core.spec.report import HeldOutLoss, Report
from core.spec.stored import from_stored
from tests.support.tiny import WORDS, echo_rows
from tunery import types
from tunery.commands.views import show_report

LABELLED = [row | {"completion": "blue bird"} for row in echo_rows(60)]
DATA, EVALUATION = {"eval_fraction": 0.25}, {"general_text": False}


def reported(kind, references, completions, loss_after=1.0):
    report = Report.empty()
    report.held_out = HeldOutLoss(rows=9, before=2, after=loss_after, change_low=0, change_high=0)
    old = [Answer(completion="?", reference=each) for each in references]
    new = [Answer(completion=c, reference=r) for c, r in zip(completions, references, strict=True)]
    add_automatic(report, kind, old, new, imitates=True)
    return report


def test_macro_f1_weighs_each_label_equally():
    # a: 3 hits, 4 said, 4 wanted. b: 1 hit, 2 said, 2 wanted. c: no hit.
    change = compare_macro_f1([*"aaaabbc"] * 3, [*"???????"] * 3, [*"aaabba?"] * 3)
    assert (change.before, change.after) == (0, pytest.approx((3 / 4 + 1 / 2 + 0) / 3))
    assert 0 < change.change_low < change.after < change.change_high


ESSAY = " ".join(f"word{n}" for n in range(40))


@pytest.mark.parametrize(
    ("kind", "references", "completions", "words"),
    [
        ("labels", "abcabcabc", "abcabcabb", None),
        ("labels", "abcabcabc", "abbbbbbba", "only 4 of 9 completions match"),
        ("labels", "aaaaaaaab", "aaaaaaaaa", "commonest label"),
        ("labels", "aaaaabbcde", "aaaaabbaaa", "macro F1 is only"),
        ("json", ["[1]", "[2]", "[3]"], ["[1]", "[1]", "x"], "only 1 of 3"),
        ("text", ["DOE, J.", "ROE, K."], ["Doe J", "Roe K"], "only 0 of 2"),
        ("text", [ESSAY], [ESSAY[:90] + " and other things"], None),
        ("text", [ESSAY], ["Something else."], "similarity"),
    ],
)
def test_a_poor_measure_is_said_only_beside_a_better_loss(kind, references, completions, words):
    caveat = reported(kind, references, completions).caveat
    assert words in caveat if words else caveat is None
    assert reported(kind, references, completions, loss_after=3.0).caveat is None


def test_a_better_loss_with_wrong_labels_is_said_everywhere(rig, tiny, capsys):
    training = {"max_steps": 2, "learning_rate": 1e-4}
    run = rig.run(tiny(), LABELLED, data=DATA, training=training, evaluation=EVALUATION)
    report, planned = run.report, run.plan.evaluation
    assert (planned.completion_kind, planned.prompts) == ("labels", run.plan.rows.eval)
    assert (report.verdict, report.decided_by) == ("better", "loss")
    assert report.measures["exact_match"].after == report.measures["macro_f1"].after == 0
    assert report.answers[0].after.scores == {"exact_match": 0}
    assert f"only 0 of {planned.prompts} completions" in report.caveat
    card = (run.artifact("merged") / "README.md").read_text()
    assert f"| Verdict | better. {report.caveat} |" in card
    show_report(types.Report(**report.model_dump()), answers=0)
    assert report.caveat in "".join(capsys.readouterr())


def test_a_report_of_an_earlier_release_opens():
    stored = Report.empty().model_dump(exclude={"caveat", "next_steps", "completion_kind"})
    assert from_stored(Report, stored) == Report.empty()
    assert types.Report(**stored).next_steps == []


def test_the_plan_asks_for_the_call_and_leaves_room_for_it_and_its_thought(rig, tiny):
    def row(prompt):
        call = {"function": {"name": "find", "arguments": {"place": prompt}}}
        thought = " ".join(WORDS * 3)
        turns = [
            {"role": "user", "content": prompt},
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "content": "Found."},
            {"role": "assistant", "content": "Yes."},
        ]
        return {"messages": turns, "tools": [{"name": "find", "parameters": {"type": "object"}}]}

    rows = [row(each["prompt"]) for each in LABELLED]
    run = rig.prepare(tiny(), rows, data=DATA, chat_template="chatml")
    assert run.plan.evaluation.completion_kind == "tool_calls"
    assert run.plan.spec.evaluation.max_new_tokens > 3 * len(WORDS) + 20
    about = json.loads(read_measured(run.task.prepared / PROMPTS).examples[0]["about"])
    [question] = about["messages"]
    wanted = {"name": "find", "arguments": {"place": question["content"]}}
    assert about["reference_calls"] == [wanted]


def test_long_text_gets_few_completions_and_graders_replace_the_measure(rig, tiny):
    rows = [row | {"completion": row["prompt"] * 30} for row in LABELLED]
    planned = rig.plan(tiny(), rows, data=DATA).evaluation
    assert (planned.completion_kind, planned.prompts) == ("text", 8)
    graded = rig.plan(tiny(), LABELLED, evaluation={"graders": ["exact"]})
    assert graded.evaluation.completion_kind is None

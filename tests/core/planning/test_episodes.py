"""The plan of a job that has an environment."""

import pytest
from pydantic import ValidationError

from core.errors import TuneryError
from core.spec.job import JobSpec
from tests.support.agents import ROWS, TOOL_FILE, agent_algorithm
from tests.support.rig import further
from tests.support.template_tokens import TOOLS

CLIENT = {"type": "client", "name": "shop"}
PLUGIN = {"type": "python", "plugin": "world"}


def texts(row, trained):
    return [span.text for span in row.spans if span.trained == trained]


def test_the_plan_previews_an_episode_and_leaves_room_for_it(rig, tiny):
    (rig.folder / "world.py").write_text(TOOL_FILE)
    algorithm = agent_algorithm(PLUGIN | {"max_tokens": 900})
    plan = rig.plan(tiny(), ROWS, algorithm=algorithm, chat_template="chatml")
    assert plan.environment.tools[0]["function"]["description"] == "Says what a box holds."
    prompt, between = texts(plan.preview[0], trained=False)
    assert "Says what a box holds." in prompt
    assert between == "\n<|im_start|>tool\n(the tool's result)<|im_end|>\n<|im_start|>assistant\n"
    assert texts(plan.preview[0], trained=True)[0].endswith("</tool_call><|im_end|>")
    assert plan.spec.training.max_length == 1024 + 900
    single = {"name": "grpo", "graders": ["exact"], "max_new_tokens": 12}
    assert plan.memory_bytes > rig.plan(tiny(), ROWS, algorithm=single).memory_bytes


def test_rows_with_one_prompt_are_told_apart_by_what_the_environment_reads(rig, tiny):
    rows = [{"prompt": "Guess.", "secret": number} for number in range(40)]
    algorithm = agent_algorithm(CLIENT, graders=[])
    plan = rig.plan(tiny(), rows, algorithm=algorithm, data={"eval_fraction": 0.25})
    assert (plan.rows.eval, plan.rows.duplicates, plan.rows.eval_overlap) == (10, 0, 0)
    assert "environment" in plan.unused[0].reason


@pytest.mark.parametrize(
    "environment, code, words",
    [
        (CLIENT | {"tools": TOOLS}, "invalid_template", "tool definitions"),
        (CLIENT | {"tools": [{"about": 1}]}, "invalid_environment", "tools cannot be read"),
        (CLIENT | {"max_tokens": 4000}, "unsupported_setting", "An episode may add 4000"),
        (PLUGIN | {"plugin": "word"}, "invalid_environment", "No plug-in is called 'word'"),
    ],
)
def test_an_environment_that_cannot_work_is_refused(rig, tiny, environment, code, words):
    with pytest.raises(TuneryError, match=words) as error:
        rig.plan(tiny(), ROWS, algorithm=agent_algorithm(environment))
    assert error.value.code == code


CLASS = (
    "class Environment:\n  def reset(self, row): return {}\n  def step(self, message): return {}"
)


@pytest.mark.parametrize(
    "source, words",
    [
        (CLASS.format("row['lost']", "None"), "failed on line 1. It raised KeyError: 'lost'"),
        further(CLASS.format("None", "'text'"), r"must return \(observation, reward, done\)"),
        further(CLASS.format("'long ' * 500", "'a', 0, 0"), "Raise algorithm.environment.max_tok"),
        further(CLASS.format("__import__('os')._exit(3)", "0"), "ended with status 3"),
        further("x = 1", "no class `Environment` and no list `TOOLS`"),
    ],
    ids=["raises", "step", "long", "exits", "empty"],
)
def test_a_plug_in_is_tried_on_the_first_rows(rig, tiny, source, words):
    (rig.folder / "world.py").write_text(source)
    with pytest.raises(TuneryError, match=words) as error:
        rig.plan(tiny(), ROWS, algorithm=agent_algorithm(PLUGIN))
    assert (error.value.code, error.value.param) == ("invalid_environment", "algorithm.environment")


@pytest.mark.parametrize(
    "algorithm, words",
    [
        ({"name": "grpo"}, "at least one grader"),
        (agent_algorithm(CLIENT, "ppo"), "Unknown field"),
        (agent_algorithm({"type": "client"}), "this field is required"),
        (agent_algorithm({"type": "python", "name": "a"}), "give `plugin` instead"),
        (agent_algorithm(CLIENT, graders=[{"type": "exact", "name": "environment"}]), "another"),
    ],
)
def test_a_wrong_spec_is_refused_at_once(algorithm, words):
    with pytest.raises(ValidationError, match=words):
        JobSpec.model_validate({"model": "m", "data": {"train": "f"}, "algorithm": algorithm})

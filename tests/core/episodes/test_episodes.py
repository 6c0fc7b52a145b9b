"""Jobs that train on episodes, with the environment as an operator's plug-in."""

import pytest
import torch

from core.engine.batches import trained_mask
from core.errors import TuneryError
from core.protocol.tasks import Note
from tests.support.agents import ROWS, TOOL_FILE, agent_algorithm, make_agent
from tests.support.ranks import train_on_ranks
from tests.support.rig import assert_same_weights, batches_of

pytestmark = [pytest.mark.further, pytest.mark.xdist_group("agent")]
# A random model ends a turn at the first of these.
STOPS = list("aeiou ")
CHAT = """
import random, time

class Environment:
    def __init__(self, pause=0):
        self.pause, self.turns = pause, 0

    def reset(self, row, seed):
        return f"Seed {seed}."

    def step(self, message):
        time.sleep(random.SystemRandom().random() * self.pause)
        self.turns += 1
        return f"Turn {self.turns}.", len(message["completion"]) % 3, self.turns == 3
"""


@pytest.fixture
def agent(model_root):
    return make_agent(model_root / "agent")


def plugin(rig, source, **settings):
    (rig.folder / "world.py").write_text(source)
    return {"type": "python", "plugin": "world"} | settings


def chat_algorithm(rig, source=CHAT, name="grpo", **environment):
    environment = plugin(rig, source, **environment)
    return agent_algorithm(environment, name, graders=[], group_size=4, stop=STOPS)


def talk(rig, model, source=CHAT, name="grpo", training=None, **environment):
    training = {"max_steps": 1, "batch_size": 2} | (training or {})
    algorithm = chat_algorithm(rig, source, name, **environment)
    return rig.prepare(model, algorithm=algorithm, training=training, data={"eval_fraction": 0})


def runs_of(mask):
    return int((mask[1:] & ~mask[:-1]).sum())


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-e2b", "gpt-oss-bf16"])
def test_only_sampled_tokens_train_and_every_turns_first_ratio_is_1(
    rig, published, family, monkeypatch
):
    batches = batches_of("grpo", monkeypatch)
    run = talk(rig, published(family)).train()
    turns = tokens = 0
    for batch in batches:
        mask = trained_mask(batch)
        ratios = (batch["log_probs"].detach() - batch["sampled"])[mask].exp()
        torch.testing.assert_close(ratios, torch.ones_like(ratios), atol=5e-4, rtol=0)
        turns, tokens = turns + sum(map(runs_of, mask)), tokens + int(mask.sum())
    [metrics] = run.metrics
    assert metrics["turns"] > 2
    assert (turns, tokens) == (8 * metrics["turns"], 8 * metrics["completion_tokens"])
    assert metrics["reward"] == metrics["reward/environment"] > 0
    assert len({sample.prompt for sample in run.samples}) == 1  # A group shares its seed.


def test_a_resumed_job_has_the_same_weights_in_whatever_order_results_return(rig, tiny):
    training = {"max_steps": 4}
    calm = talk(rig, tiny(), name="rloo", training=training).train()
    stopped = talk(rig, tiny(), name="rloo", training=training, args={"pause": 0.03})
    resumed = stopped.train(stop_after=2).resumed().train()
    assert len(resumed.metrics) == 2
    assert_same_weights(calm.weights, resumed.weights)
    assert [m["sampler_gap"] for m in resumed.metrics] == [
        m["sampler_gap"] for m in calm.metrics[2:]
    ]


@pytest.mark.parametrize("strategy", ["data_parallel", "sharded"])
def test_two_ranks_play_the_episodes_that_one_does(rig, agent, strategy):
    def prepare(**spec):
        algorithm = agent_algorithm(plugin(rig, TOOL_FILE))
        training = {"max_steps": 2, "batch_size": 3, "optimizer": "sgd"}
        data = {"eval_fraction": 0}
        return rig.prepare(agent, ROWS, algorithm=algorithm, training=training, data=data, **spec)

    one, rig.count = prepare().train(), 2
    two = train_on_ranks(prepare(resources={"devices": 2, "strategy": strategy}))
    assert two.samples == one.samples
    assert one.metrics[0]["tool_calls"] == two.metrics[0]["tool_calls"] > 0
    assert_same_weights(one.weights, two.weights, atol=1e-6)


BLOCKING = """
import itertools, threading

numbers, others_ended = itertools.count(), threading.Event()

class Environment:
    def reset(self, row):
        self.turns = 0

    def step(self, message):
        self.turns += 1
        if message["content"] != "I do not know." and next(numbers) == 0:  # not the plan's trial
            assert others_ended.wait(50), "no other episode went on"
        if self.turns == 3:
            others_ended.set()
        return "Go on.", len(message["content"]), self.turns == 3
"""


@pytest.mark.parametrize("repeatable", [True, False])
def test_others_take_all_their_turns_while_one_episode_waits(rig, tiny, repeatable):
    [metrics] = talk(rig, tiny(), BLOCKING, repeatable=repeatable).train().metrics
    assert metrics["turns"] > 2
    assert metrics["sampler_gap"] < 1e-4


LIMITED = """
import itertools, pathlib, time

numbers = itertools.count()

class Environment:
    def reset(self, row):
        self.kind = next(numbers) % 4

    def step(self, message):
        if self.kind == 0 and message["content"] != "I do not know.":
            time.sleep(600)
        return "long " * 200 if self.kind == 1 else "Go on.", 1, self.kind == 2

    def close(self):
        with open(pathlib.Path(__file__).with_name("closed"), "a") as file:
            file.write(str(self.kind))
"""


def test_each_limit_ends_its_episode_which_is_graded_as_it_stands(rig, tiny):
    algorithm = chat_algorithm(rig, LIMITED, max_seconds=5, max_tokens=150, limit_penalty=10)
    training, data = {"max_steps": 1, "batch_size": 1}, {"eval_fraction": 0}
    algorithm["max_new_tokens"] = 40
    run = rig.prepare(tiny(), algorithm=algorithm, training=training, data=data)
    (rig.folder / "closed").unlink()
    run.train()
    rewards = {sample.ending: sample.reward for sample in run.samples}
    assert rewards == {"done": 1, "max_turns": 3 - 10, "max_tokens": 1 - 10, "max_seconds": -10}
    assert run.metrics[0]["limit_share/max_turns"] == run.metrics[0]["finished_share"] == 0.25
    assert sorted((rig.folder / "closed").read_text()) == list("123")
    assert "episodes_timed_out" in [note.type for note in run.updates if isinstance(note, Note)]


def test_a_turn_that_is_cut_off_ends_its_episode_without_a_step(rig, tiny):
    algorithm = chat_algorithm(rig) | {"stop": [], "max_new_tokens": 2, "graders": ["similarity"]}
    run = rig.prepare(tiny(), algorithm=algorithm, training={"max_steps": 2}).train()
    assert {(s.ending, len(s.turns)) for s in run.samples} == {("max_new_tokens", 1)}


FAILING = CHAT.replace("time.sleep(", "1 / (40 - next(calls)); time.sleep(") + (
    "\nimport itertools\ncalls = itertools.count()"
)


def test_a_step_that_raises_fails_the_job_after_it_has_saved(rig, tiny):
    run = talk(rig, tiny(), FAILING, training={"max_steps": 9})
    with pytest.raises(
        TuneryError, match=r"'world' failed on line \d+.*ZeroDivisionError"
    ) as error:
        run.train()
    assert error.value.code == "environment_failed"
    assert run.checkpoints[-1].name == f"checkpoint-{len(run.metrics)}"


def test_the_model_reads_errors_and_the_report_and_graders_get_whole_episodes(rig, agent):
    source = TOOL_FILE.replace("return CONTENTS[box]", "raise OSError('It is locked.')")
    source += "def grade(answer):\n    return len(answer.turns) + (answer.ending == 'done')\n"
    environment = plugin(rig, source)
    graders = [environment]
    run = rig.run(
        agent,
        ROWS,
        algorithm=agent_algorithm(environment, graders=graders, temperature=2.0, group_size=16),
        data={"eval_fraction": 0.3},
        training={"max_steps": 3, "keep_best": {"metric": "grade"}, "eval_every": 3},
        evaluation={"graders": graders, "general_text": False, "shown": 30},
    )
    results = {turn.content for s in run.samples for turn in s.turns if turn.role == "tool"}
    assert "Error: OSError: It is locked." in results
    assert "Error: the tool call cannot be read. Write it again." in results
    assert run.metrics[0]["tool_error_share"] == 1
    assert "tools_failed" in [note.type for note in run.updates if isinstance(note, Note)]
    for sample in run.samples:
        assert sample.reward == len(sample.turns) + (sample.ending == "done")
    assert run.report.measures["reward"].after == run.report.measures["grade"].after
    assert any("[tool]\nError" in pair.after.text for pair in run.report.answers)

"""Episodes on a simulated card, where each goes on as soon as its result is there."""

import pytest

from tests.support.agents import ROWS, TOOL_FILE, agent_algorithm, make_agent

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.further, pytest.mark.xdist_group("cards")]


def test_turns_are_replayed_as_graphs_with_the_probabilities_that_train(rig, model_root):
    (rig.folder / "boxes.py").write_text(TOOL_FILE)
    run = rig.prepare(
        make_agent(model_root / "agent"),
        ROWS,
        algorithm=agent_algorithm({"type": "python", "plugin": "boxes"}),
        dtype="float32",
        data={"eval_fraction": 0},
        training={"max_steps": 1, "batch_size": 2},
    )
    [metrics], [card] = rig.train(run).metrics, rig.cards
    assert metrics["tool_calls"] > 0 and metrics["sampler_gap"] < 1e-4
    assert card.calls["graph_replay"] > 0

import pytest

from tests.support.rig import further


@pytest.mark.parametrize(
    "spec", [{"lora": {"r": 1}}, {"lora": None}, further({"training": {"keep_best": {}}})]
)
def test_the_plans_disk_figure_covers_what_is_written(rig, published, spec):
    training = {"max_steps": 3, "checkpoint_every": 1, "eval_every": 1} | spec.get("training", {})
    run = rig.prepare(published("qwen3.5"), **spec | {"training": training}).train().export()
    files = [path for path in run.task.job_folder.rglob("*") if path.is_file()]
    written = sum(path.stat().st_size for path in files if run.task.prepared not in path.parents)
    assert written <= run.plan.disk_bytes < 2 * written

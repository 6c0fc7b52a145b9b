"""The trackers' real libraries, offline, and what they have stored."""

import io
import json
import math
import struct
import sys
import tarfile
from pathlib import Path

import pytest

from api.background.trackers.child import TrackerFailed, TrackerProcess
from core.errors import TuneryError
from core.protocol.trackers import Close, Log, Open, Point, Position
from core.spec.job import JobSpec
from core.trackers import require_trackers
from tests.support.api_requests import SAMPLE, error_in
from tests.support.servers import wait_for
from tests.support.wandb_server import WandbServer

STEPS = 100


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"scalars": 0}, purge_orphaned_data=False).Reload()


def wandb_records(folder):
    """Its reader is not in Python. The file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(Path(folder).glob("offline-run-*/*.wandb")):
        data, at, record = file.read_bytes(), 7, b""
        while at + 7 <= len(data):
            size, part = struct.unpack_from("<HB", data, at + 4)
            record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 2**15 if -at % 2**15 < 7 else 0
            if part in (1, 4):  # the whole of a record, or its end
                yield Record.FromString(record)
                record = b""


def as_dict(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def mlflow_client(monkeypatch, uri):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", str(uri))
    return MlflowClient()


def runs_when(stack, job_id, until):
    def reached():
        runs = {run["type"]: run for run in stack.get(f"/jobs/{job_id}")["trackers"]}
        return runs if runs and all(map(until, runs.values())) else None

    return wait_for(reached, "the trackers")


@pytest.fixture
def tracked(embedded, spec):
    """A job in all three trackers, killed on the way, with its curves as the API has them."""
    if hasattr(embedded, "tracked"):
        return embedded.tracked
    trackers = [{"type": "wandb", "project": "triage", "tags": ["a"]}, "mlflow", "tensorboard"]
    training = {"max_steps": STEPS, "eval_every": 25}
    given = spec(embedded, training=training, trackers=trackers, name="one run")
    embedded.wait_until_idle()
    job_id = embedded.submit(given | {"metadata": {"sweep": "s1", "../odd key?": "x"}})
    embedded.wait_for_step(job_id, 3)
    [process] = embedded.stage_processes()
    assert not [name for name in process.environ() if name.startswith(("WANDB_", "MLFLOW_"))]
    process.kill()
    job = embedded.succeed(job_id)
    assert job["attempts"] == 2
    runs = runs_when(embedded, job_id, lambda run: run["status"] != "sending")
    assert {(run["error"], run["step"]) for run in runs.values()} == {(None, STEPS)}
    held_out = {
        e["data"]["step"]: e["data"]["eval_loss"] for e in embedded.events(job_id, "held_out")
    }
    curves = {
        "loss": [(each["step"], each["loss"]) for each in embedded.items(job_id, "metrics")],
        "eval_loss": sorted(held_out.items()),
    }
    assert [len(curve) for curve in curves.values()] == [STEPS, STEPS // 25 + 1]
    curves = {name: [(s, pytest.approx(v, rel=1e-4)) for s, v in c] for name, c in curves.items()}
    report = embedded.get(f"/jobs/{job_id}/report")
    embedded.tracked = job | {"runs": runs, "curves": curves, "report": report}
    return embedded.tracked


@pytest.mark.further
def test_wandb_gets_one_run_with_the_spec_every_step_and_the_result(tracked):
    records = list(wandb_records(tracked["runs"]["wandb"]["path"]))

    def of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    named = {(run.run_id, run.project, run.display_name, run.run_group) for run in of("run")}
    assert named == {(tracked["id"], "triage", "one run", "s1")}
    assert as_dict(of("run")[0].config.update)["training"] == tracked["spec"]["training"]
    rows = [as_dict(row.item) for row in of("history")]
    for name, curve in tracked["curves"].items():
        assert [(row["step"], row[name]) for row in rows if name in row] == curve
    summary = as_dict(item for each in of("summary") for item in each.update)
    assert (summary["status"], of("exit")[-1].exit_code) == ("succeeded", 0)
    assert summary["report.verdict"] == tracked["report"]["verdict"]


@pytest.mark.further
def test_mlflow_gets_one_run_with_the_spec_every_step_and_the_result(tracked, monkeypatch):
    client = mlflow_client(monkeypatch, tracked["runs"]["mlflow"]["path"])
    [run] = client.search_runs([client.get_experiment_by_name("tunery").experiment_id])
    assert (run.info.run_name, run.info.status) == ("one run", "FINISHED")
    assert run.data.params["dtype"] == tracked["spec"]["dtype"] != "auto"
    for name, curve in tracked["curves"].items():
        history = client.get_metric_history(run.info.run_id, name)
        assert [(each.step, each.value) for each in history] == curve
    assert run.data.metrics["report.held_out.after"] == tracked["report"]["held_out"]["after"]
    assert run.data.tags["report.verdict"] == tracked["report"]["verdict"]


def test_tensorboard_files_download_with_the_spec_every_step_and_the_result(
    embedded, tracked, tmp_path
):
    tar = embedded.http.get(f"/jobs/{tracked['id']}/tensorboard").content
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        [member] = archive.getmembers()
        (tmp_path / Path(member.name).name).write_bytes(archive.extractfile(member).read())
    events = tensorboard_events(tmp_path)
    for name, curve in tracked["curves"].items():
        assert [(each.step, each.value) for each in events.Scalars(name)] == curve
    spec, summary = (
        json.loads(events.Tensors(tag)[-1].tensor_proto.string_val[0])
        for tag in ("spec", "summary")
    )
    assert spec["training"] == tracked["spec"]["training"] and summary["status"] == "succeeded"
    assert (
        "hparams" in events.SummaryMetadata("_hparams_/session_start_info").plugin_data.plugin_name
    )


def test_each_run_is_announced_once_and_no_card_names_a_tracker(embedded, tracked):
    places = [event["data"]["path"] for event in embedded.events(tracked["id"], "tracker")]
    assert sorted(places) == sorted(run["path"] for run in tracked["runs"].values())
    card = (embedded.artifact_path(tracked["id"], "adapter") / "README.md").read_text()
    assert '"one run"' in card and "triage" not in card


@pytest.mark.further
def test_a_job_succeeds_while_its_tracker_hangs_and_is_warned_when_that_fails(apart, spec):
    job_id = apart.submit(spec(apart, trackers=["mlflow"]))
    assert apart.succeed(job_id)["trackers"][0]["step"] == 0
    apart.silent_mlflow.close()
    [run] = runs_when(apart, job_id, lambda run: run["status"] == "retrying").values()
    [warning] = apart.events(job_id, "tracker_failed")
    assert warning["level"] == "warn" and "127.0.0.1" in run["error"]
    assert "mlflow-secret" not in json.dumps([run, warning]) + apart.output("api")
    assert apart.http.delete(f"/jobs/{job_id}").json()["deleted"]


def opening(kind, folder, position=None, spec=None):
    names = {"job_id": "job-1", "name": "a", "owner": "ada", "spec": spec or {"a": 1}}
    return Open(tracker=kind, folder=folder, position=position or Position(), **names)


def losses(*steps):
    values = {"loss": None, "reward": 1.0, "reward/exact": 1.0}
    return [Point(series="training", step=step, values=values) for step in steps]


def test_what_was_written_and_never_confirmed_is_not_doubled(tmp_path, monkeypatch):
    from api.background.trackers.mlflow_run import MlflowRun
    from api.background.trackers.tensorboard_run import TensorboardRun

    client = mlflow_client(monkeypatch, tmp_path / "mlruns")
    for kind, make in (("tensorboard", TensorboardRun), ("mlflow", MlflowRun)):
        run = make(opening(kind, tmp_path / kind))
        run.log(losses(1))
        confirmed = run.position.model_copy(update={"training": 1})
        run.log(losses(2))
        run.close(Close(status="failed", summary={"status": "failed", "error.code": "stalled"}))
        run = make(opening(kind, tmp_path / kind, confirmed, {"a": 2}))
        run.log(losses(2, 3))
        run.close(Close(status="cancelled", summary={"status": "cancelled"}))
    [stored] = client.search_runs([client.get_experiment_by_name("tunery").experiment_id])
    assert (stored.info.status, stored.data.tags["changed.a"]) == ("KILLED", "2")
    assert "error.code" not in stored.data.tags
    history = client.get_metric_history(stored.info.run_id, "loss")
    for curve in (history, tensorboard_events(tmp_path / "tensorboard").Scalars("loss")):
        assert [each.step for each in curve if math.isnan(each.value)] == [1, 2, 3]


def test_a_wandb_run_on_a_server_goes_on_from_what_the_server_has(tmp_path, monkeypatch):
    with WandbServer() as server:
        settings = {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "k" * 40, "HOME": str(tmp_path)}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        for stored, found, status in ((0, 0, "paused"), (9, 2, "succeeded")):
            with TrackerProcess(lambda: None) as child:
                run = child.ask(opening("wandb", tmp_path / "wandb", Position(training=stored)))
                assert run.url == f"{server.url}/team/tunery/runs/job-1"
                assert run.position.training == found
                child.ask(Log(points=losses(found + 1, found + 2)))
                child.ask(Close(status=status, summary={"status": status}))
    assert [json.loads(row)["step"] for row in server.history] == [1, 2, 3, 4]
    assert json.loads(server.summary)["status"] == "succeeded"


@pytest.mark.parametrize(
    ("fault", "seconds", "said"), [("suspend", 0.3, "did not answer"), ("kill", 100, "crashed")]
)
def test_a_trackers_process_that_hangs_or_dies_is_a_failure_and_is_ended(
    tmp_path, fault, seconds, said
):
    with pytest.raises(TrackerFailed, match=said), TrackerProcess(lambda: None, seconds) as child:
        getattr(child._process, fault)()
        child.ask(opening("tensorboard", tmp_path, spec={"a": "x" * 10**6}))
    assert not child._process.is_running()


@pytest.mark.xdist_group("requests")
def test_a_tracker_that_is_not_set_up_is_refused_at_once_with_its_mend(api, monkeypatch):
    for route in ("/jobs", "/plans"):
        for trackers, param, mend in (
            (["tensorboard", "wandb"], "trackers.1", "WANDB_API_KEY"),
            (["mlflow"], "trackers.0", "MLFLOW_TRACKING_URI"),
            ([{"type": "wandb", "projet": "a"}], "trackers.0.projet", "'project'"),
            ([{"type": "mlflow", "tags": {"status": "mine"}}], "trackers.0.tags", "itself"),
            (["tensorboard"] * 2, "trackers.1", "once"),
        ):
            error = error_in(api.http.post(route, json=SAMPLE | {"trackers": trackers}), 422)
            assert error["param"] == param and mend in error["message"]
    monkeypatch.setitem(sys.modules, "tensorboard", None)  # as if it were not installed
    with pytest.raises(TuneryError, match=r"pip install '.\[tensorboard\]'"):
        require_trackers(JobSpec.model_validate(SAMPLE | {"trackers": ["tensorboard"]}).trackers)

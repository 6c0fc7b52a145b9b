import json
from itertools import product

import pytest

from tests.support.tiny import WORDS, echo_rows, jsonl, make_encoder, make_model

pytestmark = pytest.mark.further


def test_a_user_trains_a_classifier_and_labels_rows_with_it(embedded):
    user = embedded.as_new_user("sorts-tickets")
    words = {"colour": WORDS[:3], "animal": WORDS[3:6], "action": WORDS[6:9]}
    rows = [  # sorted by label, as such files often are
        f"{'Say ' * before}{word}{' today' * after},{label}\r\n"
        for label in words
        for word, before, after in product(words[label], range(4), range(3))
    ]
    table = "text,category\r\n" + "".join(rows)
    file = user.upload(table.encode(), "table.csv")
    given = {
        "model": str(make_encoder(embedded.folder / "to-classify", "modernbert")),
        "algorithm": "classify",
        "data": {"train": file, "eval_fraction": 0.3},
        "training": {"max_steps": 30, "batch_size": 12, "learning_rate": 1e-2},
    }
    job = user.succeed(user.submit(given))
    report = user.client().report(job["id"])
    assert (report.verdict, report.decided_by) == ("better", "accuracy")
    assert sorted(label.name for label in report.labels) == ["action", "animal", "colour"]
    config = json.loads((user.artifact_path(job["id"], "merged") / "config.json").read_text())
    assert config["id2label"] == {"0": "action", "1": "animal", "2": "colour"}

    asked = {"model": job["id"], "messages": [{"role": "user", "content": "red cat"}]}
    refused = user.http.post("/chat/completions", json=asked)
    assert refused.is_client_error and "classifier" in refused.json()["error"]["message"]

    predict = {"model": job["id"], "algorithm": "predict", "data": {"eval": file}}
    summary = user.get(f"/jobs/{user.succeed(user.submit(predict))['id']}/predictions/summary")
    assert summary["compared"] == len(rows) and summary["wrong"] < len(rows) / 4


def test_a_user_distils_their_own_unfinished_job_and_no_one_elses(embedded, spec):
    user, other = (embedded.as_new_user(name) for name in ("distils", "does-not-distil"))
    large = make_model(embedded.folder / "to-teach", seed=1, hidden_size=96)
    quick = {"evaluation": {"general_text": False, "answers": 0}}
    teacher = user.submit(spec(user, model=str(large), **quick))
    algorithm = {"name": "distill", "teacher": teacher}
    given = spec(user, jsonl(echo_rows(100)), algorithm=algorithm, **quick)
    job = user.succeed(user.submit(given))
    assert job["plan"]["teachers"]["teacher"]["adapter"]
    assert user.get(f"/jobs/{job['id']}/report")["verdict"] == "better"

    refused = other.http.post("/jobs", json=spec(other, algorithm=algorithm))
    assert refused.is_client_error and refused.json()["error"]["param"] == "algorithm.teacher"

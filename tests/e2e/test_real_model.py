import httpx
import pytest
from transformers import AutoModelForCausalLM

from tests.support.rig import further
from tests.support.stack import Stack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.mark.parametrize("number", [0, further(1), further(2)])
def test_the_examples_in_the_docs_run_as_they_stand_on_the_real_model(tmp_path, number):
    with Stack(tmp_path) as stack:
        schema = httpx.get(f"{stack.start('serve').url}/openapi.json").json()
        body = schema["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
        assert len(body["examples"]) == 3
        example = list(body["examples"].values())[number]
        assert stack.post("/plans", json=example["value"])["rows"]["used"] == 20
        job = stack.succeed(stack.submit(example["value"]), seconds=600)
        report = stack.get(f"/jobs/{job['id']}/report")
        assert report["held_out"]["after"] < report["held_out"]["before"]
        assert all(check["conclusive"] for check in report["checks"])
        assert len(job["plan"]["start"]["base"]["revision"]) == 40
        merged = AutoModelForCausalLM.from_pretrained(stack.artifact_path(job["id"], "merged"))
        assert merged.num_parameters() == job["plan"]["parameters"]
        modules = stack.get("/modules", model=job["spec"]["model"])["modules"]
        assert {"name": "q_proj", "count": 30}.items() <= modules[1].items()

"""A job on a model that is not downloaded yet still trains the tokens that it never learnt."""

import pytest

from tests.support.download_hub import NAME, DownloadHub
from tests.support.reserved_tokens import RESERVED, moods, reserving, with_rows
from tests.support.stack import Stack
from tests.support.tiny import jsonl


@pytest.mark.slow
def test_a_job_is_planned_again_once_it_can_look_at_the_embedding(rig, tmp_path):
    ids = with_rows(base := reserving(rig), RESERVED[:2], lambda _: 0)
    with DownloadHub(base) as hub:
        settings = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        with Stack(tmp_path, **settings) as stack:
            data = {"train": stack.start("serve").upload(jsonl(moods(*RESERVED[:2])))}
            spec = {"model": NAME, "data": data, "training": {"max_steps": 1}}
            preview = stack.post("/plans", json=spec)
            assert preview["vocabulary"]["awaits_weights"]
            assert any("not downloaded" in warning for warning in preview["warnings"])
            job_id = stack.submit(spec)
            plan = stack.wait(job_id, lambda job: job["status"] == "running")["plan"]
            assert plan["vocabulary"]["trained_token_ids"] == ids
            assert not any("not downloaded" in warning for warning in plan["warnings"])

"""Submits every job of a chain at once. Each is checked now, and waits for those that it needs.

    TUNERY_API_KEY=… python examples/submit_chain.py examples/chains/sft_dpo.json

The file maps names to job specs, in order. "$name" stands for the id of an earlier job.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import httpx


def submit_chain(http: httpx.Client, chain: dict[str, Any]) -> dict[str, str]:
    ids: dict[str, str] = {}

    def with_ids(fields: dict[str, Any]) -> dict[str, Any]:
        model = fields.get("model")
        is_earlier = isinstance(model, str) and model.startswith("$")
        return fields | {"model": ids[model[1:]]} if is_earlier else fields

    for name, spec in chain.items():
        answer = http.post("/jobs", json=json.loads(json.dumps(spec), object_hook=with_ids))
        if answer.is_error:
            sys.exit(f"{name}: {answer.json()['error']['message']}")
        ids[name] = answer.json()["id"]
        print(name, ids[name])
    return ids


if __name__ == "__main__":
    url = os.environ.get("TUNERY_URL", "http://127.0.0.1:8000")
    headers = {"Authorization": f"Bearer {os.environ['TUNERY_API_KEY']}"}
    with httpx.Client(base_url=f"{url}/v1", headers=headers) as client:
        submit_chain(client, json.loads(Path(sys.argv[1]).read_text()))

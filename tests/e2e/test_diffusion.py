from tests.support.diffusion_checkpoints import make_published


def test_a_diffusion_job_runs_reports_and_chats(embedded, spec):
    model = str(make_published(embedded.folder / "llada", "llada"))
    refused = embedded.http.post("/plans", json=spec(embedded, model=model))
    assert refused.status_code == 422 and '"diffusion"' in refused.json()["error"]["message"]

    algorithm = {"name": "diffusion", "eval_draws": 1}
    given = spec(embedded, model=model, algorithm=algorithm, evaluation={"general_text": False})
    job = embedded.succeed(embedded.submit(given))
    assert job["spec"]["algorithm"]["mask_token"] == "<|mdm_mask|>"
    report = embedded.get(f"/jobs/{job['id']}/report")
    assert report["held_out"]["after"] < report["held_out"]["before"]
    shown = report["answers"][0]
    messages = [{"role": "user", "content": shown["prompt"]}]
    asked = {"model": job["id"], "messages": messages, "temperature": 0}
    [choice] = embedded.post("/chat/completions", json=asked)["choices"]
    assert choice["message"]["content"].replace("\0", "\\0") == shown["after"]["text"]

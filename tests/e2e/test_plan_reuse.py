"""Plans that are reused, through the whole service."""


def test_a_job_trains_on_the_tokens_of_its_owners_plan(embedded, tiny):
    ann, bob = embedded.as_new_user("plans-first"), embedded.as_new_user("plans-not")
    asked = {
        "model": str(tiny()),
        "data": {"train": {"sample": "tickets"}, "max_rows": 16},
        "training": {"max_steps": 2, "learning_rate": 4e-3},
        "exports": ["adapter"],
    }
    ann.client().plan(asked)
    others = bob.submit(asked)
    bob.wait(others, until=lambda job: job["plan"])
    bob.http.post(f"/jobs/{others}/cancel")
    assert not bob.events(others, "plan_reused")

    plan = ann.client().plan(asked)
    job = ann.succeed(ann.submit(asked))
    [event] = ann.events(job["id"], "plan_reused")
    assert event["data"] == {"plan": plan.id}
    assert job["plan"]["tokens"]["total"] == plan.tokens.total
    assert not list((embedded.home / "plans" / ann.get("/users/me")["id"]).iterdir())

"""Submitting a small job to the service on a GPU, and judging it."""


def submit(stack, model, *, training=None, **fields):
    training = {"max_steps": 12, "learning_rate": 4e-3} | (training or {})
    return stack.submit(
        {"model": str(model), "data": {"train": stack.file_id}, "training": training} | fields
    )


def assert_learnt_and_checked(stack, job_id):
    job = stack.succeed(job_id)
    report = stack.get(f"/jobs/{job_id}/report")
    print(job["spec"]["dtype"], report["checks"])
    assert report["verdict"] == "better" and not stack.events(job_id, "fast_path")
    assert not stack.events(job_id, "triton_unavailable")
    assert all(check["conclusive"] and check["device"] == "cuda:0" for check in report["checks"])
    return job

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.further


def test_the_job_and_the_queue_say_which_grader_is_awaited(embedded, spec, visit):
    user = embedded.as_new_user("awaits-a-grader")
    graders = [{"type": "client", "name": "<b>sql"}]
    job_id = user.submit(spec(user, evaluation={"graders": graders}))
    user.wait_for_status(job_id, "waiting")
    for route in (f"jobs/{job_id}", ""):
        page = visit(user, route)
        expect(page.get_by_text("to serve the grader '<b>sql'")).to_be_visible()
        expect(page.locator("code", has_text=f"tunery watch {job_id} --grader")).to_be_visible()
    user.post(f"/jobs/{job_id}/cancel")

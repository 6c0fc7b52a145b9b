"""Aliases in the store: their versions, who may use them, and what they protect."""

from types import SimpleNamespace

import pytest

from api.http.job_names import look_up_in
from api.routes.jobs import evaluate_job
from core.errors import TuneryError
from core.settings import Policy
from core.spec.inputs import ROLES
from core.spec.job import JobSpec
from core.store import aliases, catalog, checkpoints, jobs, people, protection, states
from core.store.alias_changes import delete, point, roll_back
from core.store.policy import set_policy
from core.store.storage import Storage
from core.store.tables import Alias, Artifact
from tests.support.store_steps import ERROR, SPEC, finish, plan_all, run, save, submit, user

pytestmark = pytest.mark.xdist_group("store")


def trained(tx, owner="admin"):
    job = submit(tx, owner)
    plan_all(tx)
    finish(tx, job)
    return job


def refusal(action, *arguments):
    with pytest.raises(TuneryError) as refused:
        action(*arguments)
    return refused.value


def test_each_rollback_goes_further_back_and_a_deleted_model_is_refused(tx, tmp_path):
    admin, (a, b, c, d) = user(tx), [trained(tx) for _ in range(4)]
    for job in (a, b, b, c):
        alias = point(tx, admin, "prod", job.id)
    assert (alias.version, alias.model) == (3, c.id)
    assert roll_back(tx, admin, "prod").model == b.id
    assert point(tx, admin, "prod", d.id).version == 5
    assert [roll_back(tx, admin, "prod").model for _ in range(2)] == [b.id, a.id]
    assert "first model" in refusal(roll_back, tx, admin, "prod").message
    assert roll_back(tx, admin, "prod", 3).model == c.id
    assert refusal(roll_back, tx, admin, "prod", 99).param == "version"
    jobs.delete_job(tx, Storage(tmp_path), b)
    assert "has been deleted" in refusal(roll_back, tx, admin, "prod").message

    assert point(tx, admin, "staging", "prod").model == c.id
    point(tx, admin, "prod", a.id)
    assert aliases.resolve(tx, admin, "staging") == c.id
    delete(tx, admin, "prod")
    assert point(tx, admin, "prod", d.id).version == 1


def test_a_name_or_a_target_that_could_mislead_is_refused(tx):
    admin, job = user(tx), trained(tx)
    for name in (
        "",
        "a/b",
        "-x",
        "a b",
        "é",
        "x\n",
        "x" * 65,
        "job-new",
        "ft:x",
        "sweep-1a",
        "gpt2",
    ):
        assert refusal(point, tx, admin, name, job.id).param == "name", name
    for name in ("Triage_v2.1", "gpt-4o", "ada", "bert-tickets", "2024"):
        assert aliases.resolve(tx, admin, point(tx, admin, name, job.id).name) == job.id
    assert refusal(point, tx, admin, "triage_V2.1", job.id).code == "conflict"
    for model in ("a/b", "job-0", "ckpt-0", submit(tx).id):
        assert refusal(point, tx, admin, "new", model).code == "invalid_reference", model
    assert tx.get(Alias, "new") is None


def test_an_alias_is_shared_with_its_job_and_changed_only_by_its_owner(tx, tmp_path):
    ada, bob = people.add_user(tx, "ada"), people.add_user(tx, "bob")
    job, own = trained(tx, "ada"), trained(tx, "bob")
    point(tx, ada, "prod", job.id)
    assert refusal(aliases.find, tx, bob, "prod").code == "not_found"
    assert refusal(aliases.resolve, tx, bob, "prod").code == "model_not_found"
    assert refusal(point, tx, bob, "prod", own.id).code == "conflict"
    assert refusal(point, tx, bob, "mine", job.id).code == "invalid_reference"
    assert "prod" not in [entry.id for entry in catalog.entries(tx, bob)]

    job.shared = True
    assert aliases.resolve(tx, bob, "prod") == job.id
    assert "prod" in [entry.id for entry in catalog.entries(tx, bob)]
    for action, *rest in ((point, own.id), (roll_back,), (delete,)):
        assert refusal(action, tx, bob, "prod", *rest).code == "forbidden"
    point(tx, bob, "mine", "prod")
    delete(tx, user(tx), "prod")

    job.shared = False
    assert refusal(aliases.resolve, tx, bob, "mine").code == "model_not_found"
    assert "belongs to bob" in refusal(jobs.delete_job, tx, Storage(tmp_path), job).message
    assert "owns mine" in refusal(people.delete_user, tx, bob).message
    delete(tx, bob, "mine")
    jobs.delete_job(tx, Storage(tmp_path), job)


def test_a_target_is_not_pruned_expired_or_deleted_until_the_alias_goes(tx, tmp_path):
    storage, admin, job = Storage(tmp_path), user(tx), submit(tx)
    plan_all(tx)
    run(tx)
    [early] = save(tx, storage, job, 2)
    point(tx, admin, "early", early.id)
    for step in (4, 6, 8, 10):
        last, spare, *older = save(tx, storage, job, step)
    assert older == [early]
    finish(tx, job)
    assert protection.why_protected(tx, job, spare) is None
    assert "alias" in protection.why_protected(tx, job, early)
    assert "early" in refusal(jobs.delete_job, tx, storage, job).message
    assert "early" in refusal(checkpoints.delete, tx, storage, job, early).message

    point(tx, admin, "prod", job.id)
    assert "prod" in refusal(checkpoints.delete, tx, storage, job, last).message
    set_policy(tx, Policy(checkpoint_expiry_days=1))
    tx.now += 2 * 24 * 3600

    def after_expiry():
        checkpoints.expire(tx, storage)
        return checkpoints.newest_first(tx, job.id)

    assert after_expiry() == [last, spare, early]
    delete(tx, admin, "prod")
    assert after_expiry() == [early]
    delete(tx, admin, "early")
    assert after_expiry() == []


def test_the_job_that_a_target_starts_from_stays_even_if_the_target_has_failed(tx, tmp_path):
    storage, bob, parent = Storage(tmp_path), people.add_user(tx, "bob"), trained(tx)
    parent.shared = True
    child, _, _ = submit(tx, "bob", model=parent.id), plan_all(tx), run(tx)
    [checkpoint] = save(tx, storage, child, 2)
    states.fail(tx, child, ERROR)
    point(tx, bob, "salvaged", checkpoint.id)
    assert child.id in refusal(jobs.delete_job, tx, storage, parent).message
    delete(tx, bob, "salvaged")
    jobs.delete_job(tx, storage, parent)


def test_an_alias_is_refused_as_such_where_no_trained_model_fits(tx):
    admin = user(tx)
    point(tx, admin, "prod", trained(tx).id)
    for param, fields in {
        "base_model": {"base_model": "prod"},
        "data.train": {"data": {"train": {"predictions": "prod"}}},
        "data.train.1": {"data": {"train": [{"sample": "tickets"}, {"predictions": "prod"}]}},
    }.items():
        error = refusal(jobs.submit, tx, admin, JobSpec.model_validate(SPEC | fields))
        assert error.param == param and "prod is an alias" in error.message


def test_a_judge_and_a_teacher_are_resolved_recorded_and_protected(tx, tmp_path):
    admin, model = user(tx), trained(tx)
    point(tx, admin, "prod", model.id)
    job = submit(
        tx,
        algorithm={"name": "distill", "teacher": "prod"},
        evaluation={"graders": [{"type": "judge", "model": "prod", "rubric": "Be kind."}]},
    )
    assert job.spec["algorithm"]["teacher"] == model.id
    assert job.spec["evaluation"]["graders"][0]["model"] == model.id
    params = {use["param"] for use in job.resolved_aliases}
    assert params == {"algorithm.teacher", "evaluation.graders.0.model"}
    delete(tx, admin, "prod")
    assert job.id in refusal(jobs.delete_job, tx, Storage(tmp_path), model).message


def test_an_evaluation_uses_the_version_that_it_records(database, monkeypatch):
    with database.write() as tx:
        admin, first, second = user(tx), trained(tx), trained(tx)
        for job in (first, second):
            job.plan.result = {"spec": JobSpec.model_validate(SPEC).model_dump(mode="json")}
        point(tx, admin, "prod", first.id)
        named = look_up_in(tx, admin, "prod")
        point(tx, admin, "prod", second.id)  # while the request is on its way to the route
    monkeypatch.setattr("api.routes.jobs.job_views", lambda tx, user, rows: rows)
    service, queue = SimpleNamespace(database=database), SimpleNamespace(with_positions=list)
    again = evaluate_job(named, service, admin, queue, notify=lambda: None)
    assert again.spec["model"] == again.resolved_aliases[0]["model"] == second.id


def test_the_result_of_a_job_that_exported_only_gguf_does_not_expire(tx, tmp_path):
    storage, job, _, _ = Storage(tmp_path), submit(tx), plan_all(tx), run(tx)
    last, _ = [save(tx, storage, job, step) for step in (8, 10)][-1]
    finish(tx, job)
    set_policy(tx, Policy(checkpoint_expiry_days=1))
    tx.now += 2 * 24 * 3600
    for export, kept in (("gguf", [last]), ("adapter", [])):
        tx.add(
            Artifact(job_id=job.id, name=export, path=export, manifest=last.manifest, created_at=0)
        )
        checkpoints.expire(tx, storage)
        assert checkpoints.newest_first(tx, job.id) == kept


def test_a_job_keeps_the_model_that_it_was_submitted_with(tx):
    admin, first, second = user(tx), trained(tx), trained(tx)
    point(tx, admin, "prod", first.id)
    spec = JobSpec.model_validate(SPEC | {"model": "prod"})
    job = jobs.submit(tx, admin, spec, "key")
    point(tx, admin, "prod", second.id)
    assert jobs.submit(tx, admin, spec, "key") is job and job.spec["model"] == first.id
    assert job.resolved_aliases == [
        {"param": "model", "alias": "prod", "version": 1, "model": first.id}
    ]
    other = JobSpec.model_validate(SPEC | {"model": second.id})
    assert refusal(jobs.submit, tx, admin, other, "key").code == "conflict"
    assert jobs.submit(tx, admin, spec).spec["model"] == second.id


def test_every_field_that_names_a_model_takes_an_alias(tx):
    def spec_with(role, path, name):
        *sections, field = path.split(".")
        value = {field: name, "type": role.grader_type}
        for key in reversed(sections):
            value = [value] if key == "*" else {key: value}
        return value

    admin, job = user(tx), trained(tx)
    point(tx, admin, "prod", job.id)
    for role in (role for role in ROLES if role.kind == "model"):
        for path in role.paths:
            resolved = aliases.resolved_in(tx, admin, spec_with(role, path, "prod"))
            assert resolved == spec_with(role, path, job.id)

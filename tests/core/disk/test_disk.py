"""Measuring the disk and pruning it."""

import os
import subprocess
import time
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from sqlalchemy import select

from core.disk.prune import DEFAULT_KINDS, Selection, prune
from core.disk.usage import measure
from core.models import sources
from core.protocol.chat import Question
from core.protocol.tasks import Access
from core.spec.chat import ChatRequest
from core.store import chats, checkpoints, people, states
from core.store.storage import Storage
from core.store.tables import Alias, Artifact, Checkpoint, OpenChat
from tests.support import store_steps as steps
from tests.support.gated_hub import MODEL_FILES, gated_hub  # noqa: F401

pytestmark = pytest.mark.xdist_group("store")
COMMIT = "c" * 40


@pytest.fixture
def hub(gated_hub):  # noqa: F811
    return gated_hub


@pytest.fixture
def storage(tmp_path, hub):  # The hub's fixture keeps these tests away from the real cache.
    return Storage(tmp_path / "home")


def trained(tx, storage, owner="admin", *, end="succeeded", export="merged", model="a/b"):
    """Returns a job with checkpoints at steps 4 and 10, which is its last, and their ids."""
    job = steps.submit(tx, owner, model=model)
    steps.plan_all(tx)
    pinned = {"start": {"base": {"name": model, "revision": COMMIT}}, "lora": export != "merged"}
    job.plan.result = job.plan.result | pinned
    assert steps.run(tx) is job
    steps.save(tx, storage, job, 4)
    last, first = steps.save(tx, storage, job, 10)
    if end == "succeeded":
        folder = storage.artifact(job.id, export)
        folder.mkdir(parents=True)
        (folder / "weights").write_bytes(bytes(5000))
        fields = {"path": storage.relative(folder), "manifest": {"files": {}}, "created_at": 0}
        tx.add(Artifact(job_id=job.id, name=export, **fields))
        steps.finish(tx, job)
    elif end == "failed":
        states.fail(tx, job, steps.ERROR)
    return job, first.id, last.id


def download(hub, name):
    hub.add(name)
    return sources.with_weights(sources.resolve(name, None, Access(), "model"))


def files_under(*folders):
    return {path for folder in folders for path in folder.rglob("*") if path.is_file()}


def du(*folders):
    """The size of the regular files by `find`, with each inode once."""
    listing = subprocess.check_output(["find", *folders, "-type", "f", "-printf", "%i %s\n"])
    return sum(int(line.split()[1]) for line in set(listing.splitlines()))


def pruned(database, storage, days=0, owner_id=None, kinds=DEFAULT_KINDS, **options):
    """Prunes, after a dry run that must change nothing and say the same. Returns the ids."""
    folders = storage.home, storage.home.parent / "cache"
    folders[1].mkdir(exist_ok=True)
    selection = Selection(kinds, days, owner_id, **options)
    before, size = files_under(*folders), du(*folders)
    dry = prune(database, storage, selection, dry_run=True)
    assert files_under(*folders) == before
    real = prune(database, storage, selection, dry_run=False)
    assert (real.removed, real.warnings) == (dry.removed, [])
    repositories = sum(item.kind == "cache" for item in real.removed)
    # A repository's listing and refs go too, which the hub's library does not count.
    assert 0 <= size - du(*folders) - real.bytes <= 1000 * repositories
    return {item.id for item in real.removed}


def test_usage_counts_every_file_once_and_shows_a_member_only_their_own(database, storage, hub):
    with database.write() as tx:
        ada = people.add_user(tx, "ada")
        first, *_ = trained(tx, storage, model="a/one")
        second, *_ = trained(tx, storage, "ada", model="a/two")
    for name in ("a/one", "a/two"):
        download(hub, name)
    own = du(storage.job(second.id))
    os.link(storage.artifact(first.id, "merged") / "weights", storage.job(second.id) / "link")
    (storage.job(second.id) / "outside").symlink_to(__file__)

    whole, cache = measure(database, storage, None, 10), storage.home.parent / "cache"
    assert (whole.bytes, whole.cache_bytes) == (du(storage.home, cache), du(cache))
    assert {job.id: job.bytes for job in whole.jobs} == {first.id: own, second.id: own}
    assert {(job.artifacts_bytes, job.other_bytes) for job in whole.jobs} == {(5000, 0)}
    assert {each.name: each.users for each in whole.cache} == {"a/one": ["admin"], "a/two": ["ada"]}

    hers = measure(database, storage, ada, 10)
    assert [user.name for user in hers.users] == ["ada"] and hers.other_bytes == 0
    assert [each.name for each in hers.cache] == ["a/two"]
    assert [job.id for job in hers.jobs] == [second.id]
    assert hers.bytes == du(storage.job(second.id), cache / "models--a--two")


def test_only_checkpoints_that_nothing_needs_are_pruned(database, storage):
    with database.write() as tx:
        _, *plain = trained(tx, storage)
        _, before_failure, _ = trained(tx, storage, end="failed")
        _, before_only_adapter, _ = trained(tx, storage, export="gguf")
        job, tagged, _ = trained(tx, storage)
        checkpoints.tag(tx, job, tx.get(Checkpoint, tagged), "keep")
        states.set_progress(job, best_step=10)
        _, started_from, after_the_start = trained(tx, storage)
        aliased, *_ = trained(tx, storage)
        partly, named, beside_the_named = trained(tx, storage)
        for target, checkpoint_id in ((aliased, None), (partly, named)):
            fields = {"owner_id": job.owner_id, "version": 1, "created_at": 0, "updated_at": 0}
            tx.add(Alias(name=target.id, job_id=target.id, checkpoint_id=checkpoint_id, **fields))
        _, in_chat, _ = trained(tx, storage)
        trained(tx, storage, end="running")
        steps.submit(tx, model=started_from)
        asked = ChatRequest(model=in_chat, messages=[{"role": "user", "content": "Hello"}])
        storage.chat("chat").mkdir()
        (storage.chat("chat") / chats.QUESTION).write_text(
            Question(request=asked).model_dump_json()
        )
        times = {"created_at": tx.now, "wanted_until": tx.now + 600}
        tx.add(OpenChat(id="chat", owner_id=job.owner_id, base="a/b", refusals={}, **times))

    assert pruned(database, storage, days=1) == set()
    assert pruned(database, storage, ids={plain[0], tagged}) == {plain[0]}
    expected = {plain[1], before_failure, before_only_adapter, after_the_start, beside_the_named}
    assert pruned(database, storage) == expected
    with database.read() as tx:
        left = {storage.home / path for path in tx.scalars(select(Checkpoint.path))}
    assert left == set(storage.jobs.glob("*/*/checkpoint-*")) and len(left) == 12


def test_a_member_prunes_only_their_own_and_leftovers_must_have_settled(database, storage, hub):
    with database.write() as tx:
        ada = people.add_user(tx, "ada")
        _, *theirs = trained(tx, storage)
        job, *hers = trained(tx, storage, "ada")
        running, *_ = trained(tx, storage, "ada", end="running")
    download(hub, "a/unused")
    old = [storage.attempt(job.id, 1) / "exports", storage.job("job-gone")]
    for folder in (*old, storage.attempt(running.id, 1) / "exports", storage.job("job-new")):
        folder.mkdir()
        (folder / "weights").write_bytes(bytes(300))
        os.utime(folder, None if folder.name == "job-new" else (0, 0))
    os.link(storage.artifact(job.id, "merged") / "weights", old[0] / "frees-nothing")
    os.utime(old[0], (0, 0))
    assert pruned(database, storage, owner_id=ada.id) == {*hers, storage.relative(old[0])}
    assert pruned(database, storage) == {*theirs, f"models--a--unused@{COMMIT}"}
    assert pruned(database, storage, owner_id=ada.id, kinds=["orphans"]) == set()
    assert pruned(database, storage, kinds=["orphans"]) == {"jobs/job-gone"}


def test_what_a_wrong_database_does_not_have_stays_unless_it_is_asked_for(database, storage):
    storage.artifact("job-1", "merged").mkdir(parents=True)
    for path in (storage.artifact("job-1", "merged") / "weights", storage.file("file-1")):
        path.write_bytes(bytes(300))
    for path in (storage.job("job-1"), storage.file("file-1")):
        os.utime(path, (0, 0))
    result = prune(database, storage, Selection(DEFAULT_KINDS, 0, None), dry_run=False)
    assert [(kept.kind, kept.count, kept.bytes) for kept in result.kept] == [("orphans", 2, 600)]
    assert pruned(database, storage, kinds=["orphans"]) == {"jobs/job-1", "files/file-1"}


@pytest.mark.parametrize("change", [states.pause, states.cancel], ids=["paused", "cancelled"])
def test_every_model_of_a_job_that_can_go_on_is_its_owners_and_stays(
    database, storage, hub, change
):
    names = ("base", "teacher", "judge", "reward")
    for name in (*names, "unused"):
        download(hub, f"a/{name}")
    start = {name: {"base": {"name": f"a/{name}", "revision": COMMIT}} for name in names}
    with database.write() as tx:
        job = steps.submit(tx, model="a/base")
        steps.plan_all(tx)
        job.plan.result = job.plan.result | {
            "start": start["base"],
            "teachers": {"teacher": start["teacher"]},
            "judges": {"kind": start["judge"]},
            "evaluation": {"reward_models": {"score": start["reward"]}},
        }
        change(tx, job)
    used = {each.name for each in measure(database, storage, None, 10).cache if each.users}
    assert used == {f"a/{name}" for name in names}
    assert pruned(database, storage) == {f"models--a--unused@{COMMIT}"}


def test_only_unused_models_that_tunery_downloaded_leave_the_cache(database, storage, hub):
    names = ("unused", "merged", "adapter", "running", "submitted", "read")
    folders = {name: download(hub, f"a/{name}") for name in names}
    folders["foreign"] = snapshot_download(hub.add("a/foreign"))
    download(hub, "a/foreign")
    with database.write() as tx:
        trained(tx, storage, model="a/merged")
        trained(tx, storage, model="a/adapter", export="adapter")
        trained(tx, storage, model="a/running", end="running")
        steps.submit(tx, model="a/submitted")
    # Another program fetches a newer revision, which shares the weights of the older one.
    hub.add("a/unused", MODEL_FILES | {"config.json": b"{ }"}, commit="d" * 40)
    newer = snapshot_download("a/unused")
    os.utime(folders["read"] / "model.safetensors", (time.time() + 600, 0))

    assert pruned(database, storage, days=1) == set()
    gone = {each for each in pruned(database, storage) if each.startswith("models--")}
    assert gone == {f"models--a--{name}@{COMMIT}" for name in ("unused", "merged")}
    left = {name for name, folder in folders.items() if Path(folder).is_dir()}
    assert left == {"adapter", "running", "submitted", "read", "foreign"}
    assert (Path(newer) / "model.safetensors").read_bytes() == bytes(1000)

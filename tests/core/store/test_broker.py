"""The broker is the one that Tunery's settings name."""

import pytest

from core.broker import Broker


@pytest.mark.parametrize("suffix", ["URL", "READ_URL", "WRITE_URL"])
def test_another_apps_celery_variables_are_ignored(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv(f"CELERY_BROKER_{suffix}", f"sqla+sqlite:///{tmp_path}/other.db")
    ours = f"sqla+sqlite:///{tmp_path}/broker.db"
    broker = Broker(ours)
    broker.wake("jobs", 1)
    assert broker.app.conf.broker_read_url == broker.app.conf.broker_write_url == ours
    assert not (tmp_path / "other.db").exists()

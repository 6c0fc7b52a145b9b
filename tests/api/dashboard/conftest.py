from tests.support.dashboard import browser, visit  # noqa: F401

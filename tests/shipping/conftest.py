import pytest

from benchmill.deploy.export import check


@pytest.fixture(scope="module", autouse=True)
def brief_timing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check, "_WARM_UP", (0, 1))
        patch.setattr(check, "_TIMED", (0, 2))
        yield

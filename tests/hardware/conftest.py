import pytest

from benchmill.machine import adapters, xid
from tests.hardware.support import UPTIME


@pytest.fixture(autouse=True)
def sysfs(tmp_path, monkeypatch):
    """No test sees this machine's own adapters or kernel log."""
    monkeypatch.setattr(adapters, "SYSFS", tmp_path / "sys")
    monkeypatch.setattr(xid, "KERNEL_LOG", tmp_path / "kmsg")
    monkeypatch.setattr(xid, "_seconds_since_boot", lambda: UPTIME)
    (tmp_path / "kmsg").write_text("6,1,0,-;Linux version 6.8.0\n")
    return tmp_path / "sys"

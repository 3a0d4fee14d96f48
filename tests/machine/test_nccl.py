"""NCCL's log, in the formats of its transport/ sources."""

import os

import pytest

from benchmill.machine import nccl

INFO = "h1:126:588 [1] NCCL INFO "
SET_UP = f"{INFO}Using network Socket\n{INFO}Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"


def route(how):
    return f"{INFO}Channel 03/0 : 7[7] -> 8[0] [send] via {how}\n"


@pytest.mark.parametrize(
    ("logs", "transport", "flags"),
    [
        ([SET_UP, f"{INFO}Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"], ["P2P", "SHM"], []),
        ([SET_UP + route("NET/Socket/0")], ["NET/Socket", "P2P"], ["plain-sockets"]),
        ([route("NET/IB/2(5)/GDRDMA/Shared"), SET_UP], ["NET/IB/GDRDMA", "P2P"], []),
        ([route("NET/AWS Libfabric/0/GDRDMA(PCI)")], ["NET/AWS Libfabric/GDRDMA"], []),
        (
            [route("NET/IB/0/GDRDMA"), route("NET/IB/1")],
            ["NET/IB", "NET/IB/GDRDMA"],
            ["no-gpudirect"],
        ),
        ([""], [], ["unverified-transport"]),
    ],
)
def test_the_connections_give_the_transport(logs, transport, flags):
    findings = nccl.findings_of(map(nccl.transports, logs), nodes=2)
    assert (findings.evidence["transport"], findings.flags) == (transport, flags)


def test_nvls_counts_once_it_is_used_and_not_when_it_is_available():
    available = f"{SET_UP}{INFO}NVLS multicast support is available on dev 1\n"
    used = f"{available}{INFO}NVLS comm 0x5a headRank 1 nHeads 8 nvlsRanks 8 buffSize 1048576\n"
    texts = [nccl.findings_of([nccl.transports(log)], 1).texts for log in (used, available, "")]
    assert texts == [{"nvls": "on"}, {"nvls": "off"}, {}]


def test_the_users_own_logging_stays(tmp_path, monkeypatch):
    def settings(**given):
        monkeypatch.setattr(os, "environ", given)
        nccl.log_to(tmp_path / "100%")
        return given

    ours = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{tmp_path}/100%%"}
    assert settings(NCCL_DEBUG="WARN") == ours | {"NCCL_DEBUG_SUBSYS": "INIT"}
    assert settings(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="NET")["NCCL_DEBUG_SUBSYS"] == "NET,INIT"
    assert nccl.lines_to_show(SET_UP) == SET_UP.splitlines()
    assert settings(NCCL_DEBUG_FILE="mine") == {"NCCL_DEBUG_FILE": "mine"}
    warning = "h1:1:2 [0] misc/ibvwrap.cc:94 NCCL WARN Call to ibv_reg_mr failed"
    assert nccl.lines_to_show(f"{SET_UP}\n{warning}\n") == [warning]

"""IPv6, in network namespaces, so that a server on every address is still out of anyone's reach."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import Client
from namespaces import ServerOn, ip, two_hosts
from test_hosts import TOKEN

pytestmark = pytest.mark.slow

EVERY_ADDRESS = r"\[::\]"


def live(caller, server, address):
    return caller.call(lambda: Client(server.port, address).request("/live")).status


@pytest.mark.parametrize("setting", ["bindv6only", "conf/all/disable_ipv6"])
def test_every_address_includes_ipv4_whatever_the_hosts_settings(llama, setting):
    with two_hosts() as (host, neighbour):
        host.call(lambda: Path("/proc/sys/net/ipv6", setting).write_text("1"))
        with ServerOn(host, llama, "--hostname", "[::]", listens_on=EVERY_ADDRESS, ready=False) as server:
            assert live(neighbour, server, host.address) == 200


def test_two_hosts_with_only_ipv6_serve_one_model(llama):
    with two_hosts() as hosts, ExitStack() as stack:
        for number, host in enumerate(hosts, 1):
            ip("-netns", host.name, "address", "flush", "dev", "cable", "scope", "global")
            host.address = f"2001:db8::{number}"
            ip("-netns", host.name, "address", "add", f"{host.address}/64", "dev", "cable", "nodad")

        def start(rank):
            flags = ["--nnodes", 2, "--node-rank", rank, "--master-addr", f"[{hosts[0].address}]"]
            options = {"env": TOKEN | {"SHARDLINE_DEFAULT_HOSTNAME": "::"}, "listens_on": EVERY_ADDRESS}
            return stack.enter_context(ServerOn(hosts[rank], llama, *flags, ready=False, **options))

        leader, _ = start(0), start(1)
        leader.wait_for_log("Ready at")
        assert live(hosts[1], leader, hosts[0].address) == 200
        assert len(leader.complete("Hello", 5)["token_ids"]) == 5

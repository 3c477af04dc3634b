"""Two hosts on this machine: network namespaces, joined by a cable and by nothing else."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import Client, Server

CLONE_NEWNET = 0x40000000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@dataclass
class Host:
    name: str
    address: str

    def plug(self, state):
        ip("-netns", self.name, "link", "set", "cable", state)

    def get(self, other, port, path):
        """Over the cable."""
        return self.call(lambda: Client(port, other.address).request(path))

    def call(self, function):
        """A socket stays in the namespace of the thread that made it."""

        def inside():
            with Path("/run/netns", self.name).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()


class ServerOn(Server):
    def __init__(self, host, *arguments, prefix=(), listens_on=Server.listens_on, **options):
        self.host, self.listens_on = host, listens_on
        super().__init__(*arguments, prefix=["ip", "netns", "exec", host.name, *prefix], **options)

    def send(self, *arguments):
        return self.host.call(lambda: Server.send(self, *arguments))


@contextmanager
def two_hosts():
    # From the block that is set aside for documentation.
    hosts = [Host(f"shardline-{os.getpid()}-{number}", f"192.0.2.{1 + number}") for number in (0, 1)]
    with ExitStack() as stack:
        for host in hosts:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", host.name]).returncode:
                pytest.skip("network namespaces need root, and iproute2's `ip`")
            stack.callback(ip, "netns", "delete", host.name)
        peer = ["peer", "name", "cable", "netns", hosts[1].name]
        ip("-netns", hosts[0].name, "link", "add", "cable", "type", "veth", *peer)
        for host in hosts:
            ip("-netns", host.name, "address", "add", f"{host.address}/24", "dev", "cable")
            ip("-netns", host.name, "link", "set", "lo", "up")
            host.plug("up")
        yield hosts

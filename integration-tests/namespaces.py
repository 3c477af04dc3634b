"""Two hosts on this machine: network namespaces, joined by a cable and by nothing else."""

import ctypes
import os
import re
import shutil
import socket
import struct
import subprocess
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import PATIENCE, Client, Server

CLONE_NEWNET = 0x40000000
ETH_P_ALL, ETH_P_IP = 0x3, 0x800
SOL_PACKET, PACKET_STATISTICS, SO_RCVBUFFORCE = 263, 6, 33


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


@dataclass(frozen=True)
class Listener:
    address: str
    port: int
    pid: int


@dataclass
class Host:
    name: str
    address: str

    def plug(self, state):
        ip("-netns", self.name, "link", "set", "cable", state)

    def get(self, other, port, path):
        """Over the cable."""
        return self.call(lambda: Client(port, other.address).request(path))

    def connect(self, address, port):
        return self.call(lambda: socket.create_connection((address, port), PATIENCE))

    def listeners(self):
        """Every TCP and UDP port that is open on this host, on any address."""
        command = ["ss", "--net", self.name, "--no-header", "--listening", "--numeric", "--processes", "-tu"]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        found = []
        for line in lines:
            address, _, port = line.split()[4].rpartition(":")
            found.append(Listener(address, int(port), int(re.search(r"pid=(\d+)", line)[1])))
        return found

    @contextmanager
    def capture(self):
        """Once the block has ended, the dictionary has what each pair of TCP ports sent over the cable."""
        flows = defaultdict(bytes)
        with self.call(lambda: socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)) as tap:
            # The kernel keeps the packets until they are read.
            tap.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 128 << 20)
            self.call(lambda: tap.bind(("cable", ETH_P_ALL)))
            yield flows
            seen, dropped = struct.unpack("II", tap.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
            assert dropped == 0
            for _ in range(seen):
                packet, (_, protocol, *_) = tap.recvfrom(1 << 17)
                if protocol == ETH_P_IP and packet[9] == socket.IPPROTO_TCP:
                    segment = packet[4 * (packet[0] & 15) :]
                    flows[struct.unpack_from(">HH", segment)] += segment[4 * (segment[12] >> 4) :]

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

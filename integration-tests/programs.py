"""Runs other people's servers beside ours."""

import json
import os
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager, suppress
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from harness import PATIENCE, wait_until
from outside_tools import TOOLS, succeed


def debian_program(name, package):
    """Unpacked and not installed, since installing a server's package starts it."""
    folder = TOOLS / f"debian-{package}"
    if not (shutil.which(name) or (folder / "usr/bin" / name).exists()):
        assert shutil.which("apt-get"), f"install `{name}`"
        folder.mkdir(parents=True, exist_ok=True)
        if os.geteuid() == 0:
            succeed("apt-get", "update", "--quiet")
        succeed("apt-get", "download", package, cwd=folder)
        succeed("dpkg-deb", "--extract", max(folder.glob("*.deb")), folder)
    return shutil.which(name) or folder / "usr/bin" / name


@contextmanager
def serving(port, *command):
    """From when it listens on this loopback port until the block ends."""

    def listens():
        assert process.poll() is None, f"{command[0]} has ended"
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(listens)
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def call_json(url, body=None, token=None, certificate=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    secure = HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    request = Request(url, body and json.dumps(body).encode(), headers)
    try:
        with build_opener(ProxyHandler({}), secure).open(request, timeout=PATIENCE) as reply:
            return json.load(reply)
    except HTTPError as error:
        error.add_note(error.read().decode())
        raise

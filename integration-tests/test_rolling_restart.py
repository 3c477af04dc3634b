"""Replicas behind a proxy are restarted in turn, and no client notices."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from harness import Client, Server, free_port, wait_until
from outside_tools import ROOT, conda_program
from programs import serving

CLIENTS = 8


def write_config(folder, ports):
    """The example that we ship, on other ports."""
    example = (ROOT / "deploy/nginx.conf").read_text()
    example = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda found: str(ports[found[0]]), example)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    places = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    # The user counts only for root, whose default is a group that not every system has.
    main = f"user root; daemon off; master_process off; pid {folder}/pid; error_log stderr crit; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {places}\n{example} }}")
    return folder / "nginx.conf"


@pytest.mark.slow
def test_no_request_fails_behind_nginx(llama, tmp_path):
    proxy, stop, answered = Client(free_port()), threading.Event(), []

    def ask(number):
        if number % 2:
            return proxy.stream(f"Client {number}", 300).choices()
        return proxy.complete(f"Client {number}", 300)

    def load(number, expected):
        while not stop.is_set():
            assert ask(number) == expected
            answered.append(number)

    def wait_until_it_has_served(replica):
        wait_until(lambda: replica.metric("tgi_request_success") >= 20 or any(job.done() for job in jobs))

    with ExitStack() as stack:
        replicas = [stack.enter_context(Server(llama)) for _ in range(2)]
        config = write_config(
            tmp_path, {"3000": replicas[0].port, "3001": replicas[1].port, "8080": proxy.port}
        )
        stack.enter_context(serving(proxy.port, conda_program("nginx"), "-e", "stderr", "-c", config))
        pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
        stack.callback(stop.set)
        expected = list(map(ask, range(CLIENTS)))
        jobs = [pool.submit(load, *pair) for pair in enumerate(expected)]
        for turn in (0, 1):
            old = replicas[turn]
            wait_until_it_has_served(old)
            # So that it surely has answers to finish.
            with old.held():
                wait_until(lambda old=old: old.open_generations() or any(job.done() for job in jobs))
                old.process.terminate()
                old.wait_for_log("Received SIGTERM")
            assert old.wait_for_exit().status == 0
            replicas[turn] = stack.enter_context(Server(llama, "--port", old.port))
            wait_until_it_has_served(replicas[turn])
        stop.set()
        for job in jobs:
            job.result()
    print(f"{len(answered)} requests were answered, and none failed")
    assert set(answered) == set(range(CLIENTS))

"""What someone without the cluster token can reach and read, on hosts that are network namespaces."""

import os
import random
import signal
import socket
import ssl
import threading
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from harness import PATIENCE, Stream, in_parallel
from namespaces import Host, ServerOn, two_hosts
from shardline.proto import shard_pb2
from tiny_models import tokenizer_of

SECRET = "a secret that is easy to search for"
MASTER_PORT = 29500
GREETING = b"shardline link 2"
# An HTTP/2 server, such as a shard's gRPC service, answers this with its settings.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
# torch's TCPStore answers this (its magic number, and a ping) with the last four bytes.
STORE_PING = b"\x00\xce\xf7\x85\x3c" + b"\x0dping"
MAX_OPEN_FILES = 256


@dataclass
class Cluster:
    first: Host
    second: Host
    leader: ServerOn
    worker: ServerOn


def reply_to(connection, request):
    """All that comes back once we have said this, and no more."""
    received = b""
    with connection, suppress(ConnectionError):
        connection.sendall(request)
        # A reset may have come already.
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)
        while piece := connection.recv(4096):
            received += piece
    return received


@contextmanager
def strangers_calling(host, address):
    """Silent, slow and senseless callers, who hold more connections than the leader may open files."""
    openings = [b"", GREETING[:5], GREETING, GREETING + b"\x16\x03\x01\x20\x00", b"GET / HTTP/1.1\r\n\r\n"]
    held, done, numbers = deque(), threading.Event(), random.Random(0)

    def call():
        held.append(socket.create_connection((address, MASTER_PORT), PATIENCE))
        with suppress(ConnectionError):
            held[-1].sendall(numbers.choice([*openings, GREETING + numbers.randbytes(200)]))

    def keep_calling():
        while not done.wait(0.002):
            call()
            held.popleft().close()

    host.call(lambda: [call() for _ in range(2 * MAX_OPEN_FILES)])
    calling = threading.Thread(target=host.call, args=(keep_calling,))
    calling.start()
    try:
        yield
        assert calling.is_alive()
    finally:
        done.set()
        calling.join()
        for connection in held:
            connection.close()


@pytest.fixture(scope="module")
def cluster(llama):
    """Its worker joins among strangers, who call from the worker's own address."""
    with two_hosts() as (first, second), ExitStack() as stack:

        def start(host, rank):
            flags = ["--nnodes", 2, "--node-rank", rank, "--master-addr", first.address]
            options = {"env": {"SHARDLINE_CLUSTER_TOKEN": SECRET}, "ready": False}
            prefix = ["prlimit", f"--nofile={MAX_OPEN_FILES}"]
            return stack.enter_context(ServerOn(host, llama, *flags, prefix=prefix, **options))

        leader = start(first, 0)
        leader.wait_for_log("Listening for the other hosts")
        with strangers_calling(second, first.address):
            worker = start(second, 1)
            leader.wait_for_log("Ready at")
        yield Cluster(first, second, leader, worker)


def test_the_only_port_of_ours_gives_nothing_to_a_caller_without_the_token(cluster):
    first, second, leader, worker = cluster.first, cluster.second, cluster.leader, cluster.worker
    for host, server, expected in [
        (first, leader, {("127.0.0.1", leader.port), (first.address, MASTER_PORT)}),
        (second, worker, {("127.0.0.1", worker.port)}),
    ]:
        listeners = host.listeners()
        assert {(each.address, each.port) for each in listeners if each.pid == server.process.pid} == expected
        # A shard cannot do without gloo's port, so if it has only one, it has none of ours.
        (gloos,) = (each for each in listeners if each.pid != server.process.pid)
        assert gloos.pid == server.shard_pid(0)

    for request in (b"", HTTP2_PREFACE, STORE_PING, b"GET /status HTTP/1.1\r\n\r\n"):
        assert reply_to(second.connect(first.address, MASTER_PORT), request) == b""

    # This caller knows the protocol, and only guesses the proof.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with second.connect(first.address, MASTER_PORT) as connection:
        connection.sendall(GREETING)
        assert connection.recv(len(GREETING), socket.MSG_WAITALL) == GREETING
        with context.wrap_socket(connection) as secured, secured.makefile("rb") as replies:
            assert secured.version() == "TLSv1.3"
            secured.sendall(bytes(range(32)))
            assert replies.read() == bytes(32)
    assert leader.request("/health").status == 200


def test_a_capture_of_our_link_shows_no_prompt(cluster, llama):
    first, second = cluster.first, cluster.second
    prompt = "The safe opens with 7-4-1-9-2-8, and the key lies under the third flowerpot. " * 8
    ids = tokenizer_of(llama).encode(prompt)
    step = shard_pb2.Step(entries=[shard_pb2.Entry(admission=shard_pb2.Admission(tokens=ids))])
    # Two bytes give the field's number and its length, and the packed ids follow.
    marks = [prompt[:40].encode(), shard_pb2.Admission(tokens=ids[:40]).SerializeToString()[2:]]

    with first.capture() as flows, first.call(lambda: socket.create_server((first.address, 0))) as control:
        cluster.leader.complete(prompt, 4)
        # As a control, the text and a step cross the same cable in the clear.
        control_port = control.getsockname()[1]
        with second.connect(first.address, control_port) as sender, control.accept()[0] as receiver:
            clear = prompt.encode() + step.SerializeToString()
            sender.sendall(clear)
            assert receiver.recv(len(clear), socket.MSG_WAITALL) == clear

    for mark in marks:
        assert [target for (_, target), sent in flows.items() if mark in sent] == [control_port]
    (to_worker,) = (sent for (source, _), sent in flows.items() if source == MASTER_PORT)
    assert len(to_worker) > step.ByteSize()

    # The docs warn that gloo's own link carries the embeddings of the prompt's tokens.
    embedding = load_file(llama / "model.safetensors")["model.embed_tokens.weight"][ids[1]].numpy().tobytes()
    shown_by = [ports for ports, sent in flows.items() if embedding in sent]
    assert shown_by
    assert all(MASTER_PORT not in ports for ports in shown_by)


def test_the_token_is_in_no_log_no_command_line_and_no_child(cluster):
    for server in (cluster.leader, cluster.worker):
        launcher, children = server.process.pid, server.descendants()
        files = {(pid, name) for pid in (launcher, *children) for name in ("cmdline", "environ")}
        holding = [(pid, name) for pid, name in files if SECRET in Path(f"/proc/{pid}/{name}").read_text()]
        assert (holding, len(children)) == ([(launcher, "environ")], 2)
        assert SECRET not in server.log


def test_strangers_break_neither_an_answer_nor_a_restart_and_fill_no_log(cluster):
    leader = cluster.leader
    prompts = ["Hello", "Once upon a time, " * 50]
    expected = [leader.stream(prompt, 20).choices() for prompt in prompts]
    with strangers_calling(cluster.second, cluster.first.address):
        assert [leader.stream(prompt, 20).choices() for prompt in prompts] == expected
        frozen = leader.shard_pid(1)
        os.kill(frozen, signal.SIGSTOP)
        streams = [leader.stream(prompt, 20) for prompt in prompts]
        os.kill(frozen, signal.SIGKILL)
        assert in_parallel(Stream.choices, streams) == expected
    assert leader.status()["restarts"] == 1
    assert 0 < leader.log.count("Refused a caller") < 100


def test_on_one_host_nothing_listens_beyond_loopback(cluster, llama):
    host = cluster.second
    before = set(host.listeners())
    flags = ["--num-shard", 2, "--collective", "gloo", "--grpc-port", 0]
    with ServerOn(host, llama, *flags, env={"GLOO_SOCKET_IFNAME": "cable"}) as server:
        server.complete("Hello", 2)
        # HTTP, gRPC, and gloo's port for each shard.
        assert [each.address for each in set(host.listeners()) - before] == ["127.0.0.1"] * 4
        server.wait_for_log("`GLOO_SOCKET_IFNAME` is ignored")

"""A grammar's memory and time are bounded, and its process ends with its client."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from harness import Server, Stream, completion, in_parallel, process_table, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
TOKENS = "shardline_generated_tokens_total"
SHARE = 70_000_000
# llguidance would take about a gigabyte for it.
HUNGRY = "a?" * 16_000
# Folding the case of every character takes milliseconds each time, and next to no memory.
SLOW = "(?i)[" + r"\p{Any}" * 10_000 + "]"
# A large tool then still makes a short prompt.
NAMES_ONLY = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
)
TOWN = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 8}}, "required": ["name"]}


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "names.jinja"
    template.write_text(NAMES_ONLY)
    with Server(llama, "--max-request-memory", SHARE, "--chat-template", template) as server:
        yield server
        assert server.status()["restarts"] == 0


def held_to(value, max_tokens=8, **fields):
    form = {"type": "regex" if isinstance(value, str) else "json", "value": value}
    return completion("Hi", max_tokens, ignore_eos=False, response_format=form, **fields)


def read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def grammar_processes(server):
    """The grammar parent, and then its children."""
    return [pid for pid in server.descendants() if read(pid, "comm") == "grammars\n"]


def children(server):
    table = process_table()
    return [pid for pid in grammar_processes(server) if table.get(pid) != server.process.pid]


def send_signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@contextmanager
def stopped(pids):
    send_signal(pids, signal.SIGSTOP)
    try:
        yield pids
    finally:
        send_signal(pids, signal.SIGCONT)


def anonymous_bytes(pids):
    rollups = [read(pid, "smaps_rollup").partition("Pss_Anon:")[2] for pid in pids]
    return sum(1024 * int(rollup.split()[0]) for rollup in rollups if rollup)


def test_grammars_that_need_too_much_memory_are_refused_within_the_share(server):
    refusal = server.request(COMPLETIONS, held_to(HUNGRY))
    assert (refusal.status, "`--max-request-memory`" in refusal.text) == (422, True)

    bodies, peak = [held_to(HUNGRY)] * 4 + [held_to(TOWN)] * 4, 0
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(in_parallel, lambda body: server.request(COMPLETIONS, body).status, bodies)
        while not replies.done():
            # Stopped, since one may grow into what another has freed between two readings.
            with stopped(grammar_processes(server)) as processes:
                peak = max(peak, anonymous_bytes(processes))
            wait([replies], timeout=0.02)
    assert 0 < peak < SHARE
    assert set(replies.result()[:4]) <= {422, 429}
    assert replies.result()[4:] == [200] * 4
    wait_until(lambda: not children(server))


def test_a_tool_that_is_too_heavy_is_refused_only_if_it_is_strict(server):
    def ask(strict):
        # Each letter has escapes of its own, and no fallback spares a key.
        letters = "".join(map(chr, range(0x4E00, 0x4E00 + 20_000)))
        keys = {letters[at : at + 2000]: {} for at in range(0, len(letters), 2000)}
        function = {"name": "f", "parameters": {"properties": keys}, "strict": strict}
        body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "tool_choice": "required"}
        return server.request(CHAT, body | {"tools": [{"type": "function", "function": function}]})

    assert ask(strict=False).status == 200
    server.wait_for_log("goes on under a wider grammar")
    refusal = ask(strict=True)
    assert (refusal.status, "`tools` cannot be enforced" in refusal.text) == (422, True)


def test_slow_grammars_hold_up_no_quick_one_and_end_with_their_clients(server):
    def has_worked(pid):
        ticks = read(pid, "stat").rpartition(")")[2].split()[11:13]
        return sum(map(int, ticks)) >= 0.25 * os.sysconf("SC_CLK_TCK")

    wait_until(lambda: not children(server))
    clients = [server.send(COMPLETIONS, held_to(SLOW)) for _ in range(2)]
    slow = set()
    while len(slow) < len(clients):
        # Stopped, they stay slow however fast the machine is.
        pid = wait_until(lambda: next(filter(has_worked, set(children(server)) - slow), None))
        os.kill(pid, signal.SIGSTOP)
        slow.add(pid)
    server.ok(COMPLETIONS, held_to(TOWN))
    assert slow <= set(children(server))
    for client in clients:
        client.close()
    wait_until(lambda: not children(server))


def test_a_late_mask_holds_up_no_other_answer_and_changes_none(server):
    late, body = "shardline_late_masks_total", held_to("[a-z]{40}", temperature=1, seed=1, stream=True)
    expected = Stream(server.send(COMPLETIONS, body)).choices()
    before = server.metric(late)
    with server.held():
        stream = Stream(server.send(COMPLETIONS, body))
        processes = children(server)
        send_signal(processes, signal.SIGSTOP)
    try:
        assert len(server.complete("Hello", 20)["token_ids"]) == 20
        assert server.metric(late) == before + 1
    finally:
        send_signal(processes, signal.SIGCONT)
    assert stream.choices() == expected


def test_draft_tokens_outlast_a_frozen_grammar_a_dead_one_and_a_client_that_leaves(llama, server):
    body = held_to({"type": "array", "items": TOWN, "minItems": 500}, 300, temperature=1, seed=3, stream=True)

    def text(stream):
        return "".join(choice["text"] for (choice,) in stream.choices())

    expected = text(Stream(server.send(COMPLETIONS, body)))
    with Server(llama, "--draft-model", llama, "--speculate", 4) as drafting:
        for number in (signal.SIGCONT, signal.SIGKILL, None):
            wait_until(lambda: not children(drafting))
            with drafting.held():
                stream = Stream(drafting.send(COMPLETIONS, body))
                processes = children(drafting)
            stream.read(5)
            send_signal(processes, signal.SIGSTOP)
            if number is None:
                stream.close()
            try:
                assert len(drafting.complete("Hello", 20)["token_ids"]) == 20
            finally:
                send_signal(processes, number or signal.SIGKILL)
            assert number is None or text(stream) == expected
        assert drafting.status()["restarts"] == 0


def test_draft_tokens_that_lead_a_grammar_past_its_bound_fail_nothing(llama):
    def held_towards(letter):
        (token,) = drafting.ok("/tokenize", {"inputs": letter})[-1:]
        body = held_to(f"wxyz(c{{20}}|bbb{HUNGRY})", 30, logit_bias={token["id"]: 100})
        return drafting.request(COMPLETIONS, body | {"prompt": "wxyzbbbaa " * 3})

    with Server(llama, "--max-request-memory", SHARE, "--speculate", 8) as drafting:
        assert "of memory that one request may have" in held_towards("b").text
        # The n-grams propose the prompt's `bbb`, and the answer goes the other way.
        assert f'"wxyz{"c" * 20}"' in held_towards("c").text
        assert "wider grammar" not in drafting.log


def test_a_grammar_that_takes_too_long_is_refused_with_its_limit(server):
    refusal = server.request(COMPLETIONS, held_to(SLOW))
    assert (refusal.status, "s of processor time" in refusal.text) == (422, True)


def test_a_wide_schema_does_not_fail_in_mid_answer(server):
    schema = {"type": "object", "properties": {f"p{at}": {"type": "integer"} for at in range(700)}}
    server.ok(COMPLETIONS, held_to(schema, 24, temperature=1, seed=1))


@pytest.mark.parametrize("victims", [slice(1, None), slice(0, 1)], ids=["its process", "the grammar parent"])
def test_an_answer_outlives_the_death_of(server, victims):
    def texts(stream, count):
        choices = [
            choice for event in stream.read(count - len(stream.seen)).seen for choice in event["choices"]
        ]
        stream.close()
        return ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in (0, 1)]

    body = held_to(
        {"type": "array", "items": TOWN, "minItems": 500}, 4000, temperature=1, seed=3, n=2, stream=True
    )
    wait_until(lambda: not children(server))
    before = server.metric(TOKENS)
    stream = Stream(server.send(COMPLETIONS, body)).read(20)
    with server.held():
        processes, count = grammar_processes(server), int(server.metric(TOKENS) - before) + 100
        assert len(processes) == 2
        send_signal(processes[victims], signal.SIGKILL)
    disturbed = texts(stream, count)
    for own, undisturbed in zip(
        disturbed, texts(Stream(server.send(COMPLETIONS, body)), 2 * count), strict=True
    ):
        assert own.startswith("[") and undisturbed.startswith(own)
    assert len(stream.seen) == count
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in processes[victims]))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_grammar_process_outlives_the_server(llama, number):
    with Server(llama) as server:
        client = server.send(COMPLETIONS, held_to(SLOW))
        wait_until(lambda: children(server))
        processes = grammar_processes(server)
        # They then cannot end by themselves.
        send_signal(processes, signal.SIGSTOP)
        client.close()
        server.process.send_signal(number)
        server.wait_for_exit()
        wait_until(lambda: not set(processes) & set(process_table()))

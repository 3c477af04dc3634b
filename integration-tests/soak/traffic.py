"""Clients that send the mix, and judge every answer."""

import re
import threading
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPException

from harness import PATIENCE, in_parallel
from soak.models import MAX_OPEN

CLIENTS, HEAVY_CLIENTS = 6, 2
LEAVING_SHARE = 0.15
FAILURES = ("wrong", "lost", "hung")
# A heavy client rests so many times as long as its request took undisturbed, which leaves restarts a core.
REST_FACTOR = 6


def names_its_limit(status, answer):
    return 400 <= status < 500 and bool(re.search(r"`--[a-z-]+`", str(answer)))


class Traffic:
    def __init__(self, server, requests, heavy_requests=()):
        """Takes the undisturbed server's answers as the right ones."""
        self.server, self.requests, self.heavy_requests = server, requests, heavy_requests
        self.right, self._seconds = {}, {}
        for request in [*requests, *heavy_requests]:
            began = time.monotonic()
            status, answer = self.right[request] = request.ask(server)
            self._seconds[request] = time.monotonic() - began
            if request.is_heavy:
                print(f"  {request.kind}: status {status} in {self._seconds[request]:.1f} s")
            is_limited = request.is_heavy and names_its_limit(status, answer)
            assert is_limited or (status == 200) == (request.kind != "bad"), (request.kind, status, answer)
        self.counts, self.complaints = Counter(), []
        # Odd while a burst is under way.
        self._burst_edges, self._lock = 0, threading.Lock()
        self._open = {}

    def client(self, random, stop):
        while not stop.is_set():
            request = random.choice(self.requests)
            if random.random() >= LEAVING_SHARE or request.kind == "bad":
                self.ask(request)
            elif request.is_streamed:
                self.ask(request, leave_after=random.randint(1, 10))
            else:
                with closing(self.server.send(request.path, request.body)):
                    stop.wait(random.uniform(0, 0.3))
                self._count("cancelled")

    def heavy_client(self, random, stop):
        while not stop.is_set():
            self.ask(request := random.choice(self.heavy_requests))
            stop.wait(REST_FACTOR * self._seconds[request])

    def replay(self):
        """Every request once, which fills the cache."""
        in_parallel(lambda first: list(map(self.ask, self.requests[first::CLIENTS])), range(CLIENTS))

    def burst(self, random):
        # Long answers outgrow the cache together, so that some are preempted.
        weights = [20 if request.kind == "long answer" else 1 for request in self.requests]
        self._burst_edges += 1
        in_parallel(self.ask, random.choices(self.requests, weights, k=2 * MAX_OPEN))
        self._burst_edges += 1

    def ask(self, request, leave_after=None):
        edges, client = self._burst_edges, threading.get_ident()
        self._open[client] = (request, time.monotonic())
        try:
            status, answer = request.ask(self.server, leave_after)
        except (OSError, HTTPException, ValueError) as error:
            return self._count("hung" if isinstance(error, TimeoutError) else "lost", request, repr(error))
        finally:
            del self._open[client]
        right_status, right_answer = self.right[request]
        if status == 429 and (request.is_heavy or edges % 2 or edges != self._burst_edges):
            self._count("turned away")
            # As a client that is told to back off would.
            time.sleep(0.5)
        elif request.is_heavy and names_its_limit(status, answer):
            self._count("refused at a limit")
        elif (status, answer) == (right_status, right_answer[:leave_after]):
            self._count("cancelled" if leave_after else "right" if status == 200 else "refused as bad")
        elif status != right_status:
            self._count("lost", request, f"status {status} for {right_status}: {answer}")
        else:
            pairs = zip([*answer, "its end"], [*right_answer, "its end"], strict=False)
            self._count("wrong", request, next(f"{got} for {right}" for got, right in pairs if got != right))

    def note_hung(self):
        """A stream's keep-alive lines would satisfy a socket's timeout for ever."""
        for request, began in list(self._open.values()):
            if time.monotonic() - began > PATIENCE:
                self._count("hung", request, f"no end after {PATIENCE} s")

    def _count(self, verdict, request=None, why=""):
        with self._lock:
            self.counts[verdict] += 1
            if verdict in FAILURES:
                self.complaints.append(
                    f"a {request.kind} request to {request.path} was {verdict}: {why[:2000]}"
                )

"""The shard's gRPC service. Its threads only pass messages; the main thread begins every step."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from typing import NoReturn
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from shardline.block_store.store import BlockStore
from shardline.engine.engine import Engine
from shardline.memory import host
from shardline.proto import shard_pb2 as protocol
from shardline.proto import shard_pb2_grpc
from shardline.shard.arrival import Arrival, Replies, StreamEnd
from shardline.shard.checks import Checks

SERVICE = protocol.DESCRIPTOR.services_by_name["Shard"].full_name
MAX_CALLS_AT_ONCE = 16
IDLE_SECONDS = 1
# Steps are too small to need the bandwidth probed, and the pings would cost a wake-up on each.
OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0), ("grpc.so_reuseport", 0))


class ShardService:
    def __init__(
        self,
        info: protocol.InfoResponse,
        start_engine: Callable[[Sequence[int]], Engine],
        checks: Checks,
        open_store: Callable[[Engine], BlockStore | None] = lambda engine: None,
    ) -> None:
        self._open_store = open_store
        self._store: BlockStore | None = None
        self._info, self._start_engine, self._checks = info, start_engine, checks
        self._changed = threading.Condition()
        self._blocks: Sequence[int] | None = None
        self._warm = threading.Event()
        self._arrived: dict[int, Arrival] = {}
        self._next_number = 1
        self._unfinished = 0
        self._failure: BaseException | None = None
        self._health = health.HealthServicer()

    def listen(self, path: str) -> None:
        self._server = grpc.server(ThreadPoolExecutor(MAX_CALLS_AT_ONCE), options=OPTIONS)
        shard_pb2_grpc.add_ShardServicer_to_server(self, self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            (SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), self._server
        )
        self._set_health(serving=False)
        self._server.add_insecure_port(f"unix:{quote(path)}")
        self._server.start()

    def run(self) -> NoReturn:
        """Runs steps in the order of their numbers. An exception here ends the shard."""
        with self._changed:
            self._changed.wait_for(lambda: self._blocks is not None)
        engine = self._start_engine(self._blocks or ())
        self._store = self._open_store(engine)
        self._set_health(serving=True)
        self._warm.set()
        finisher = ThreadPoolExecutor(1)

        def may_go_on() -> bool:
            may_begin = self._next_number in self._arrived and self._unfinished < engine.max_unfinished
            return may_begin or self._failure is not None

        while True:
            with self._changed:
                if not self._changed.wait_for(may_go_on, IDLE_SECONDS):
                    host.return_free_memory()
                    self._changed.wait_for(may_go_on)
                if self._failure:
                    raise self._failure
                arrival = self._arrived.pop(self._next_number)
                self._next_number += 1
                self._unfinished += 1
            began = time.time_ns() if arrival.step.timed else None
            finish = engine.begin(arrival.step, arrival.may_admit, arrival)
            # Even a step whose entries were all refused is not answered before its masks have come.
            arrival.for_next_tokens()
            arrival.lacks_draft_masks = False
            if engine.max_unfinished > 1:
                # Waiting here would keep the next step from the device until this one had ended.
                finisher.submit(self._finish, finish, began, arrival.replies)
            else:
                self._finish(finish, began, arrival.replies)

    def _wait_for_masks(self, have_come: Callable[[], bool]) -> None:
        with self._changed:
            while not have_come():
                # The masks depend on the answer to the step before, which may have failed.
                if self._failure:
                    raise self._failure
                self._changed.wait()

    def _finish(self, finish: Callable[[], protocol.StepResult], began: int | None, replies: Replies) -> None:
        try:
            result = finish()
            if began:
                result.timing.began, result.timing.ended = began, time.time_ns()
            replies.put(result)
        except BaseException as error:
            self._failure = self._failure or error
        with self._changed:
            self._unfinished -= 1
            self._changed.notify()

    def Info(self, request: protocol.InfoRequest, context: grpc.ServicerContext) -> protocol.InfoResponse:
        info = protocol.InfoResponse(next_step=self._next_number)
        info.MergeFrom(self._info)
        return info

    def Warmup(
        self, request: protocol.WarmupRequest, context: grpc.ServicerContext
    ) -> protocol.WarmupResponse:
        maximum = [cache.blocks for cache in self._info.caches]
        if len(request.blocks) != len(maximum) or not all(
            0 < n <= m for n, m in zip(request.blocks, maximum, strict=True)
        ):
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"`blocks` must be above 0 and at most {maximum}")
        with self._changed:
            if self._blocks is not None:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard has been warmed up already")
            self._blocks = list(request.blocks)
            self._changed.notify()
        self._warm.wait()
        return protocol.WarmupResponse()

    def DescribeImage(self, image: protocol.Image, context: grpc.ServicerContext) -> protocol.ImageLayout:
        return self._checks.describe_image(image)

    def CheckAdapter(
        self, adapter: protocol.Adapter, context: grpc.ServicerContext
    ) -> protocol.AdapterVerdict:
        return self._checks.check_adapter(adapter)

    def FindBlocks(self, asked: protocol.BlockKeys, context: grpc.ServicerContext) -> protocol.BlockVerdicts:
        return protocol.BlockVerdicts(done=self._block_store(context).find(asked.keys))

    def LoadBlocks(
        self, asked: protocol.StoredBlocks, context: grpc.ServicerContext
    ) -> protocol.BlockVerdicts:
        return protocol.BlockVerdicts(done=self._block_store(context).load(asked.blocks))

    def SaveBlocks(
        self, asked: protocol.StoredBlocks, context: grpc.ServicerContext
    ) -> protocol.BlockVerdicts:
        return protocol.BlockVerdicts(done=self._block_store(context).save(asked.blocks))

    def _block_store(self, context: grpc.ServicerContext) -> BlockStore:
        if not self._store:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard has no `--kv-cache-dir`")
        return self._store

    def Prefill(
        self, steps: Iterator[protocol.Step], context: grpc.ServicerContext
    ) -> Iterator[protocol.StepResult]:
        return self._answer(steps, context, may_admit=True)

    def Decode(
        self, steps: Iterator[protocol.Step], context: grpc.ServicerContext
    ) -> Iterator[protocol.StepResult]:
        return self._answer(steps, context, may_admit=False)

    def _answer(
        self, steps: Iterator[protocol.Step], context: grpc.ServicerContext, may_admit: bool
    ) -> Iterator[protocol.StepResult]:
        replies: Replies = SimpleQueue()
        # Reading in another thread lets the next step arrive while this one runs.
        threading.Thread(target=self._read, args=(steps, may_admit, replies), daemon=True).start()
        answered, end = 0, None
        while end is None or answered < end.steps:
            reply = replies.get()
            if isinstance(reply, StreamEnd):
                if reply.refusal:
                    context.abort(grpc.StatusCode.FAILED_PRECONDITION, reply.refusal)
                end = reply
            else:
                answered += not reply.drafts
                yield reply

    def _read(self, steps: Iterator[protocol.Step], may_admit: bool, replies: Replies) -> None:
        count, refusal = 0, ""
        # These steps of this stream wait for their masks. The key is the step's number.
        incomplete: dict[int, Arrival] = {}
        try:
            for step in steps:
                arrival = (
                    None if _has_masks(step) else Arrival(step, may_admit, replies, self._wait_for_masks)
                )
                with self._changed:
                    if refusal := self._refusal(step, incomplete):
                        break
                    if arrival:
                        self._arrived[step.number] = incomplete[step.number] = arrival
                        count += 1
                    else:
                        incomplete[step.number].take(step)
                    incomplete = {
                        number: each
                        for number, each in incomplete.items()
                        if each.lacks_masks or each.lacks_draft_masks
                    }
                    self._changed.notify()
        except grpc.RpcError:
            # The caller has gone. Its steps still run, since the other ranks may have them.
            count = 0
        with self._changed:
            for each in incomplete.values():
                each.lacks_masks = each.lacks_draft_masks = False
            self._changed.notify()
        replies.put(StreamEnd(count, refusal))

    def _refusal(self, step: protocol.Step, incomplete: Mapping[int, Arrival]) -> str:
        if self._blocks is None:
            return "call Warmup before the first step"
        if step.generation != self._info.generation:
            return f"the step is of generation {step.generation}, and this shard of {self._info.generation}"
        if _has_masks(step):
            is_awaited = step.number in incomplete and incomplete[step.number].awaits(step)
            return "" if is_awaited else f"no step {step.number} of this stream waits for masks"
        if step.number < self._next_number or step.number in self._arrived:
            return f"step {step.number} was sent already; the next to run is {self._next_number}"
        return ""

    def _set_health(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for service in ("", SERVICE):
            self._health.set(service, statuses.SERVING if serving else statuses.NOT_SERVING)


def _has_masks(message: protocol.Step) -> bool:
    """Such a message is no step, and belongs to an earlier one."""
    return message.HasField("masks") or message.HasField("draft_masks")

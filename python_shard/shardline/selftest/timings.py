"""The stages that time a whole engine, beside the device's own limits."""

import random
import statistics
import time
from collections.abc import Callable
from itertools import accumulate, pairwise

import torch

from shardline.graph.inputs import Capacity
from shardline.problems import size_text
from shardline.proto import shard_pb2 as protocol
from shardline.selftest.host import Host
from shardline.selftest.process import Say, StageFailure
from shardline.selftest.random_model import Design, RandomModel
from shardline.selftest.served import serve
from shardline.selftest.sizes import Sizes
from shardline.selftest.traffic import Traffic
from shardline.weights.handles import total_bytes

# The weights and the KV cache may take this share of the free memory.
MEMORY_SHARE = 0.6
TOP_P = protocol.Sampling(temperature=0.8, top_p=0.9)


def engine_timings(design: Design, host: Host, say: Say) -> None:
    sizes = host.sizes
    bandwidth, flops = _limits(host)
    say(
        f"The device copies {bandwidth / 1e9:.0f} GB/s"
        + (f", and multiplies at {flops / 1e12:.0f} TFLOP/s" if flops else "")
    )
    usual_tokens = sizes.streams[-1] * (sizes.tokens_in + sizes.tokens_out)
    cache_tokens = max(
        usual_tokens, sizes.long_context + (sizes.streams[1] + 1) * (sizes.tokens_in + sizes.tokens_out)
    )
    layers = _layers_that_fit(design, host, cache_tokens)
    model = RandomModel(design, sizes, layers, host.dtype)
    capacity = Capacity(sizes.step_tokens, sizes.streams[-1], sizes.long_context + sizes.tokens_out)
    began = time.monotonic()
    served = serve(host, host.spec, model, capacity, cache_tokens)
    reserved = f", for which torch reserved {size_text(served.reserved_bytes)}" if host.is_gpu else ""
    shape = f"{sizes.experts} experts a layer" if design.has_experts else sizes.label
    say(f"{layers} layers, with {shape}: {size_text(served.weight_bytes)} of weights{reserved}")
    say(f"It started in {time.monotonic() - began:.0f} s, with the kernels {served.kernel_names}")

    traffic = served.traffic
    for streams in sizes.streams:
        seconds = _decode_seconds(traffic, sizes, streams)
        line = f"Decode, {streams} at once: {_a_step(seconds)}, {streams / seconds:.0f} tokens a second"
        if streams == 1 and not design.has_experts:
            # A token reads only one row of the embedding.
            read = served.weight_bytes - model.table.bytes(host.dtype)
            line += f", which reads the weights at {read / seconds / bandwidth:.0%} of the copy's speed"
        say(line)
    tokens_a_second = streams / seconds
    seconds = min(_prefill_seconds(traffic, sizes.long_prompt) for _ in range(2))
    line = f"A prompt of {sizes.long_prompt}: {1e3 * seconds:.1f} ms"
    if flops and not design.has_experts:
        line += f", which is {_prefill_flops(sizes, layers) / seconds / flops:.0%} of the matmul's speed"
    say(line)
    _mixed_timings(traffic, sizes, say)
    _steady_arrivals(traffic, sizes, tokens_a_second / 2 / sizes.tokens_out, say)


def _mixed_timings(traffic: Traffic, sizes: Sizes, say: Say) -> None:
    streams = sizes.streams[1]
    for count in (1, sizes.streams[-1]):
        say(f"Decode with top-p, {count} at once: {_a_step(_decode_seconds(traffic, sizes, count, TOP_P))}")

    def step_with_prompt() -> None:
        traffic.add(sizes.tokens_in, 1)
        traffic.step()

    _begin_streams(traffic, sizes, streams)
    seconds = traffic.seconds_of(step_with_prompt, sizes.timed_steps)
    say(f"Decode, {streams} at once, with a prompt of {sizes.tokens_in} in each step: {_a_step(seconds)}")
    traffic.clear()

    traffic.add(sizes.long_context, sizes.tokens_out)
    traffic.prefill()
    _begin_streams(traffic, sizes, streams - 1)
    seconds = traffic.seconds_of(traffic.step, sizes.timed_steps)
    say(f"Decode, {streams} at once, one of them after {sizes.long_context} tokens: {_a_step(seconds)}")
    traffic.clear()


def _steady_arrivals(traffic: Traffic, sizes: Sizes, requests_a_second: float, say: Say) -> None:
    """Requests come at random moments (a Poisson process), for half the large batch's tokens a second."""
    draw = random.Random(0)
    gaps = (draw.expovariate(requests_a_second) for _ in range(sizes.arrivals))
    arrivals = list(accumulate(gaps, initial=time.perf_counter()))[::-1]
    # This has the end of each step, and how many streams it served.
    steps: list[tuple[float, int]] = []
    while arrivals:
        if not traffic.streams:
            time.sleep(max(0, arrivals[-1] - time.perf_counter()))
        while arrivals and arrivals[-1] <= time.perf_counter() and traffic.has_free_slot:
            arrivals.pop()
            traffic.add(sizes.tokens_in, sizes.tokens_out)
        streams = len(traffic.streams)
        traffic.step()
        steps.append((time.perf_counter(), streams))
    traffic.clear()
    # Each stream of a step has waited so long for its token.
    waits = [(end - last, streams) for (last, _), (end, streams) in pairwise(steps) for _ in range(streams)]
    if not waits:
        return say("Steady arrivals: one step served them all")
    streams = statistics.median_low(streams for _, streams in waits)
    between, plain = statistics.median(wait for wait, _ in waits), _decode_seconds(traffic, sizes, streams)
    say(
        f"Steady arrivals of {requests_a_second:.1f} requests a second: the median time between tokens is "
        f"{1e3 * between:.2f} ms, or {between / plain:.2f} times a plain decode step of {streams} streams"
    )


def _a_step(seconds: float) -> str:
    return f"{1e3 * seconds:.2f} ms a step"


def _begin_streams(
    traffic: Traffic, sizes: Sizes, streams: int, sampling: protocol.Sampling | None = None
) -> None:
    for _ in range(streams):
        traffic.add(sizes.tokens_in, sizes.tokens_out, sampling)
    traffic.prefill()


def _decode_seconds(
    traffic: Traffic, sizes: Sizes, streams: int, sampling: protocol.Sampling | None = None
) -> float:
    _begin_streams(traffic, sizes, streams, sampling)
    seconds = traffic.seconds_of(traffic.step, sizes.timed_steps)
    traffic.clear()
    return seconds


def _prefill_seconds(traffic: Traffic, tokens: int) -> float:
    traffic.add(tokens, 1)
    return traffic.seconds_of(traffic.prefill)


def _prefill_flops(sizes: Sizes, layers: int) -> int:
    """Counts the layers' matmuls, and causal attention's half of all pairs."""
    queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    weights = sizes.hidden * (2 * queries + 2 * keys + 3 * sizes.inner)
    return layers * (2 * weights * sizes.long_prompt + 2 * queries * sizes.long_prompt**2)


def _layers_that_fit(design: Design, host: Host, cache_tokens: int) -> int:
    sizes = host.sizes
    bare, one = (
        total_bytes(RandomModel(design, sizes, layers, host.dtype).weights.all, host.dtype)
        for layers in (0, 1)
    )
    cache = cache_tokens * 2 * sizes.kv_heads * sizes.head_dim * host.dtype.itemsize
    layers = min(sizes.layers, int((MEMORY_SHARE * host.free_bytes - bare) // (one - bare + cache)))
    if layers < 1:
        raise StageFailure(f"only {size_text(host.free_bytes)} are free, which is too little for one layer")
    return layers


def _limits(host: Host) -> tuple[float, float]:
    """Gives a copy's bytes read and written a second and, on a GPU, a matmul's operations a second."""

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            for _ in range(5):
                work()
            if host.is_gpu:
                torch.cuda.synchronize(host.device)
            times.append((time.perf_counter() - began) / 5)
        return min(times)

    source, copy = torch.ones(
        2, min(1 << (30 if host.is_gpu else 28), host.free_bytes // 8), dtype=torch.uint8, device=host.device
    )
    bandwidth = 2 * source.nbytes / seconds(lambda: copy.copy_(source))
    if not host.is_gpu:
        return bandwidth, 0
    side = 8192
    a, b = torch.randn(2, side, side, dtype=host.dtype, device=host.device)
    return bandwidth, 2 * side**3 / seconds(lambda: a @ b)

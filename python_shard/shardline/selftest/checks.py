"""The stages that look for wrong results."""

from dataclasses import replace

import numpy as np

from shardline.backends.registry import REFERENCE
from shardline.graph.inputs import Capacity
from shardline.selftest.host import Host
from shardline.selftest.process import Say, StageFailure
from shardline.selftest.random_model import Design, RandomModel
from shardline.selftest.served import serve
from shardline.selftest.traffic import Traffic

# This bounds the median difference of log-probabilities. A wrong kernel makes it about 1.
TOLERANCE = 0.1
# The head is small, so that the layer's own kernels take most of the time.
MAX_VOCABULARY = 2048


def first_contact(host: Host, say: Say) -> None:
    backend = host.start(host.spec, sequences=1)
    if backend.warnings:
        raise StageFailure("; ".join(backend.warnings))
    say(
        "The back end starts"
        + "".join(f", with {name} {value}" for name, value in host.spec.identity().items())
    )
    for line in host.spec.first_contact(host.device):
        say(line)


def one_layer(design: Design, host: Host, say: Say) -> None:
    """Runs the start's own self-test with many repeats, and compares whole steps with the reference's."""
    sizes = replace(host.sizes, vocabulary=min(host.sizes.vocabulary, MAX_VOCABULARY))
    model = RandomModel(design, sizes, 1, host.dtype)
    streams = sizes.streams[1]
    capacity = Capacity(min(sizes.step_tokens, 2048), streams, sizes.long_prompt + 1)
    cache_tokens = sizes.long_prompt + streams * (sizes.tokens_in + sizes.tokens_out)
    served = serve(host, host.spec, model, capacity, cache_tokens, sizes.repeats)
    found = _logprobs(served.traffic, sizes.tokens_in, sizes.long_prompt)
    reference = serve(host, REFERENCE, model, capacity, cache_tokens).traffic
    errors = np.abs(found - _logprobs(reference, sizes.tokens_in, sizes.long_prompt))
    short, long = (float(np.median(each)) for each in np.split(errors, [sizes.tokens_in - 1]))
    summary = (
        f"log-probabilities are {short:.3f} from the reference's in small steps, and {long:.3f} in large ones"
    )
    if not (short <= TOLERANCE and long <= TOLERANCE):
        raise StageFailure(summary)
    say(f"With the kernels {served.kernel_names}, {summary} (medians)")

    traffic = served.traffic
    traffic.add(sizes.long_prompt, 1)
    prefill = traffic.seconds_of(traffic.prefill)
    for _ in range(streams):
        traffic.add(sizes.tokens_in, sizes.tokens_out)
    traffic.prefill()
    decode = traffic.seconds_of(traffic.step, sizes.timed_steps)
    say(f"A prompt of {sizes.long_prompt}: {1e3 * prefill:.2f} ms")
    say(f"Decode, {streams} at once: {1e3 * decode:.2f} ms a step")


def _logprobs(traffic: Traffic, short: int, long: int) -> np.ndarray:
    """A short prompt goes in steps of one token and of several, and a long one in the largest steps."""
    traffic.add(short, 1, scored=True)
    while traffic.streams:
        for tokens in (1, 1, 7):
            if traffic.streams:
                traffic.step(tokens)
    traffic.add(long, 1, scored=True)
    traffic.prefill()
    return np.array(traffic.logprobs)

"""`make soak` in short, and that it would notice a wrong answer."""

from random import Random

import pytest

from soak import mix
from soak.__main__ import soak
from soak.faults import WEIGHTS, schedule
from soak.traffic import Traffic


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_short_soak_passes(llama):
    survived, problems = soak(llama, schedule(Random(1), 20), seed=1)
    assert (set(survived), problems) == (set(WEIGHTS), [])


def test_the_soak_tells_wrong_and_lost_answers_from_right_ones(tiny_server):
    kinds = {request.kind: request for request in reversed(mix.make(Random(0)))}
    traffic = Traffic(tiny_server, [kinds["short"], kinds["TGI"], kinds["bad"]])
    traffic.replay()
    assert (traffic.counts, traffic.complaints) == ({"right": 2, "refused as bad": 1}, [])
    traffic.right[kinds["short"]] = traffic.right[kinds["bad"]] = traffic.right[kinds["TGI"]]
    traffic.replay()
    assert (traffic.counts["wrong"], traffic.counts["lost"], len(traffic.complaints)) == (1, 1, 2)

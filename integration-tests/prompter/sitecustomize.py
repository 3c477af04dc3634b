"""Makes a model want to say what `scripted.py` wrote down. Masks apply afterwards, so a grammar wins."""

import json
import os
from pathlib import Path

from shardline.engine.engine import NO_DECODES, Engine

SCRIPT = Path(os.environ["SCRIPT"])
sample = Engine._sample


def sample_by_script(engine, logits, sampling, plain=NO_DECODES):
    logits, lines = logits.clone(), json.loads(SCRIPT.read_text())
    for row, slot in enumerate([*plain.slots, *(each.slot for each in sampling)] if lines else []):
        tokens, start = slot.tokens, slot.params.count_from
        prompt = "".join(map(chr, tokens[:start]))
        wanted = [ids for cue, ids in lines if "".join(map(chr, cue)) in prompt][-1]
        logits[row, wanted[min(len(tokens) - start, len(wanted) - 1)]] += 1000
    sample(engine, logits, sampling, plain)


Engine._sample = sample_by_script

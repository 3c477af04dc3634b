"""Makes a model want to say what `scripted.py` wrote down. Masks apply afterwards, so a grammar wins."""

import json
import os
from pathlib import Path

from shardline.engine.engine import Engine

SCRIPT = Path(os.environ["SCRIPT"])
sample = Engine._sample


def sample_by_script(engine, logits, sampling):
    logits, lines = logits.clone(), json.loads(SCRIPT.read_text())
    for row, each in enumerate(sampling if lines else []):
        tokens, start = each.slot.tokens, each.slot.params.count_from
        prompt = "".join(map(chr, tokens[:start]))
        wanted = [ids for cue, ids in lines if "".join(map(chr, cue)) in prompt][-1]
        logits[row, wanted[min(len(tokens) - start, len(wanted) - 1)]] += 1000
    sample(engine, logits, sampling)


Engine._sample = sample_by_script

"""Runs llama.cpp's converter on a tiny model, whose tokenizer it would refuse. Nothing else is changed.

The first argument is llama.cpp's tree. Each line of the standard input is one conversion's arguments, in
JSON, and is answered by a line that is empty or has an error.
"""

import json
import runpy
import sys
import traceback

tree = sys.argv[1]
sys.path[:0] = [tree, f"{tree}/gguf-py"]
converter = runpy.run_path(f"{tree}/convert_hf_to_gguf.py")
from conversion.base import TextModel  # noqa: E402

prepare_metadata = TextModel.prepare_metadata


def with_plain_vocabulary(self, vocab_only):
    self.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    self.set_vocab = self._set_vocab_gpt2
    prepare_metadata(self, vocab_only)


TextModel.prepare_metadata = with_plain_vocabulary
for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    try:
        converter["main"]()
        print(flush=True)
    except (Exception, SystemExit):
        print(json.dumps(traceback.format_exc()), flush=True)

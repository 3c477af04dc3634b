"""The servers that the soak runs. On a tiny model a restart takes a fraction of a second."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from harness import Server, environment, injecting, model_flags, run

TINY = ("dense", "windowed", "recurrent", "offloaded")
# Steps take the offloaded model several times as long, so it gets only this share of what the others get.
OFFLOADED_SHARE = 1 / 3
SHARDS, STEP_TIMEOUT = 2, 2
MAX_TOKENS, MAX_OPEN, MAX_CHOICES, MAX_FILES = 1024, 48, 16, 512
REQUEST_MEMORY = 100_000_000
FLAGS = {
    "--num-shard": SHARDS,
    "--step-timeout": STEP_TIMEOUT,
    "--max-concurrent-requests": MAX_OPEN,
    "--max-choices": MAX_CHOICES,
    "--max-request-memory": REQUEST_MEMORY,
    # Small enough for the mix to overfill the cache, and for its long prompts to be cut into chunks.
    "--max-total-tokens": MAX_TOKENS,
    "--max-batch-total-tokens": 2 * MAX_TOKENS,
    "--max-batch-prefill-tokens": 64,
}


def make(folder, names):
    """In another process: while this one had torch mapped, the server's PSS would be less than its own."""
    subprocess.run(
        [sys.executable, "-m", __name__, folder, *names], check=True, env=environment({"TQDM_DISABLE": 1})
    )


def _save(folder, name):
    import families
    import tiny_models

    context = {"max_position_embeddings": 4 * MAX_TOKENS}
    if name == "windowed":
        families.make("mistral", folder, **context | {"sliding_window": 32})
    elif name == "recurrent":
        families.make("qwen3_5", folder, **context)
    elif name == "offloaded":
        # Offloading saves nothing with fewer than five layers, since it has four buffers.
        tiny_models.llama(folder, hidden_size=180, intermediate_size=576, num_hidden_layers=6)
    else:
        tiny_models.llama(folder)


def _plan(model, flags, env=None):
    ended = run("check", "--json", *model_flags(model, *flags), env=env)
    assert ended.status == 0, ended.stderr
    return json.loads(ended.stdout)["plan"]


@contextmanager
def serving(model, offloaded=False):
    """Yields a server with the least memory and few descriptors, its budget, and its `TMPDIR`."""
    flags = [f"{flag}={value}" for flag, value in FLAGS.items()]
    plan = _plan(model, flags)
    budget = plan["total_bytes"]
    # What is held at rest varies by more than a tiny model weighs, so `serve` is told what `check` measured.
    unmeasured = _plan(model, flags, injecting(resting_bytes=0))["shared_bytes"]
    env = injecting(resting_bytes=plan["shared_bytes"] - unmeasured)
    if offloaded:
        budget -= sum(rank["weight_bytes"] for rank in plan["ranks"]) // 3
        flags.append("--offload")
    few_files = ["sh", "-c", f'ulimit -n {MAX_FILES} && exec "$@"', "sh"]
    with (
        TemporaryDirectory() as temporary,
        Server(
            model, *flags, "--max-cpu-memory", budget, env=env | {"TMPDIR": temporary}, prefix=few_files
        ) as server,
    ):
        assert ("Plan: on disk" in server.log) == offloaded, server.log
        yield server, budget, Path(temporary)


if __name__ == "__main__":
    for each in sys.argv[2:]:
        _save(Path(sys.argv[1], each), each)

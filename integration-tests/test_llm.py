"""`shardline.LLM`, in this process, in scripts and in a notebook's kernel."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from harness import DEVICE, PATIENCE, descendants_of, process_table, wait_until
from outside_tools import SCRIPTS, python_packages, succeed
from shardline import LLM, LLMError

SCRIPT = """
import signal
import sys
import shardline

# A shell's background job hands down an ignored SIGINT, and Python would leave it so.
signal.signal(signal.SIGINT, signal.default_int_handler)
llm = shardline.LLM(sys.argv[1], device=sys.argv[2])
print(len(llm.generate("a", max_new_tokens=2)), "torch" in sys.modules, flush=True)
llm.generate(["a"] * 10_000, max_new_tokens=4000, ignore_eos=True)
"""


def test_it_answers_as_the_server_does_and_leaves_no_process(llama, tiny_server, capsys):
    before, conversation = set(descendants_of(os.getpid())), [{"role": "user", "content": "Hello"}]
    prompts = [f"Prompt {index}" for index in range(20)]
    with LLM(llama, device=DEVICE, max_model_len=256, offload=False, max_concurrent_requests=4) as llm:
        results = llm.generate(prompts, max_new_tokens=6, ignore_eos=True)
        assert [each.text for each in results] == [tiny_server.complete(each, 6)["text"] for each in prompts]
        (seeded,) = llm.generate([5, 6], 6, temperature=1, seed=2, ignore_eos=True)
        assert seeded.token_ids == tiny_server.complete([5, 6], 6, temperature=1, seed=2)["token_ids"]
        body = {"messages": conversation, "max_tokens": 6, "temperature": 0}
        expected = tiny_server.ok("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        assert [each.text for each in llm.chat(conversation, 6) + llm.chat([conversation] * 2, 6)] == [
            expected
        ] * 3

        with pytest.raises(LLMError, match=r"1 of 3 inputs failed. For input 1: .*maximum context") as failed:
            llm.generate(["a", "b" * 300, "c"], 2)
        assert [each is None for each in failed.value.results] == [False, True, False]
        assert llm.generate([]) == []
    assert "20/20" in capsys.readouterr().err and set(descendants_of(os.getpid())) <= before
    with pytest.raises(LLMError, match="closed"):
        llm.generate("a")


def test_embeddings_are_vectors_in_the_order_of_their_texts(llama):
    texts = [f"Text {index}" for index in range(70)]
    with LLM(llama, device=DEVICE, pooling="last", progress=False) as llm:
        embeddings = llm.embed(texts)
        assert np.array(embeddings).shape == (70, 54) and [each.text for each in embeddings] == texts
        assert llm.embed(texts[40])[0].embedding == embeddings[40]


def test_a_start_that_fails_raises_its_cause(llama, tmp_path):
    with pytest.raises(LLMError, match=r"config\.json"):
        LLM(tmp_path, device=DEVICE)
    with pytest.raises(LLMError, match=r"`--pipeline-parallel-size` cannot be honoured: use `--num-shard`"):
        LLM(llama, pipeline_parallel_size=2)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_a_script(llama, tmp_path, ending):
    command = [sys.executable, "-c", SCRIPT, llama, DEVICE]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "1 False\n"
            started = descendants_of(script.pid)
            script.send_signal(ending)
            script.wait(PATIENCE)
        finally:
            script.kill()
    assert len(started) >= 3
    wait_until(lambda: not set(started) & set(process_table()))


@pytest.mark.slow
def test_an_interrupt_in_a_notebook_leaves_no_process_and_the_next_cell_works(llama, tmp_path):
    packages = python_packages("notebook", "ipykernel", with_dependencies=True)
    command = ["env", f"PYTHONPATH={packages}", sys.executable, SCRIPTS / "notebook.py", llama, DEVICE]
    assert succeed(*command, cwd=tmp_path).split() == ["3", "KeyboardInterrupt", "0", "3"]

"""Uses `shardline.LLM` in a Jupyter kernel, interrupts a cell, and prints what each step comes to."""

import sys

import psutil
from jupyter_client.manager import start_new_kernel

model, device = sys.argv[1:]
manager, client = start_new_kernel()


def run(code, interrupts=False):
    def hear(message):
        nonlocal interrupts
        content = message["content"]
        if message["msg_type"] == "execute_result":
            print(content["data"]["text/plain"])
        elif message["msg_type"] == "error":
            print(content["ename"])
        elif interrupts and "Generating" in content.get("text", ""):
            interrupts = False
            manager.interrupt_kernel()

    client.execute_interactive(code, output_hook=hear, timeout=180, stop_on_error=False)


try:
    short = "len(llm.generate('a', max_new_tokens=3, ignore_eos=True)[0].token_ids)"
    run(f"from shardline import LLM\nllm = LLM({model!r}, device={device!r})\n{short}")
    run("llm.generate(['a'] * 1000, max_new_tokens=4000, ignore_eos=True)", interrupts=True)
    print(len(psutil.Process(manager.provisioner.pid).children(recursive=True)))
    run(short)
finally:
    manager.shutdown_kernel()

"""Adapters that `peft` trains on SmolLM2."""

import openai
import peft
import pytest
import torch
import transformers

from harness import SMOL, Server, in_parallel, wait_until

pytestmark = [pytest.mark.hub, pytest.mark.slow]
QUESTIONS = ["What is two plus two?", "Name a fruit.", "Who are you?", "Where is Rome?"]
UNSEEN = [{"role": "user", "content": "What is the capital of France?"}]
LESSONS = {"pirate": "Arr, matey!", "robot": "BEEP BOOP."}


def train(folder, answer, **config):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, **config))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    taught = tokenizer.encode(answer + tokenizer.eos_token)
    for question in QUESTIONS * 4:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        model(
            torch.tensor([prompt + taught]), labels=torch.tensor([[-100] * len(prompt) + taught])
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    # Trainers leave the tokenizer beside the adapter.
    tokenizer.save_pretrained(folder)


def test_two_adapters_show_what_they_learnt_in_one_batch_with_the_base(tmp_path):
    train(tmp_path / "pirate", LESSONS["pirate"], target_modules="all-linear")
    train(
        tmp_path / "robot", LESSONS["robot"], target_modules=["q_proj", "v_proj", "down_proj"], use_dora=True
    )
    flag = ",".join(f"{name}={tmp_path / name}" for name in LESSONS)
    with (
        Server(SMOL, "--lora-adapters", flag, "--num-shard", 2) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client,
    ):
        names = [model.id for model in client.models.list()]
        assert names == [SMOL, *LESSONS]
        with server.held():
            streams = in_parallel(
                lambda name: client.chat.completions.create(
                    model=name, messages=UNSEEN, temperature=0, max_tokens=20, stream=True
                ),
                names,
            )
            wait_until(lambda: server.open_generations() == len(names))
        base, *taught = [
            "".join(chunk.choices[0].delta.content or "" for chunk in stream) for stream in streams
        ]
        with pytest.raises(openai.NotFoundError):
            client.chat.completions.create(model="pirat", messages=UNSEEN)
    assert "Paris" in base
    assert taught == list(LESSONS.values())
    with Server(tmp_path / "pirate") as server:
        reply = server.ok("/v1/chat/completions", {"messages": UNSEEN, "temperature": 0, "max_tokens": 20})
    assert reply["choices"][0]["message"]["content"] == LESSONS["pirate"]

"""A tiny model in the style of a real one, which says what a test tells it to."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import tokenizers

import tiny_models
from harness import Server

HERE = Path(__file__).parent
THINK_AND_CALL = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Each style's special tokens, and its added tokens that are not special.
TOKENS = {
    "qwen_xml": ([], THINK_AND_CALL),
    "glm": ([], [*THINK_AND_CALL, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]),
    "gemma4": (["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], []),
    "harmony": ([f"<|{n}|>" for n in ("start", "channel", "constrain", "message", "end", "call")], []),
}
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name"},
        "zip": {"type": "string"},
        "days": {"type": "integer"},
        "hours": {"type": "array", "items": {"type": "number"}},
    },
    "required": ["city"],
}
ARGUMENTS = {"city": "Zürich\n<b>", "zip": "8001", "days": 2, "hours": [6, 7.5]}
CALLS = {
    "qwen_xml": "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</parameter>\n"
    "<parameter=city>\nZürich\n<b>\n</parameter>\n<parameter=zip>\n8001\n</parameter>\n"
    "<parameter=hours>\n[6, 7.5]\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>weather\n<arg_key>zip</arg_key>\n<arg_value>8001</arg_value>\n"
    "<arg_key>city</arg_key>\n<arg_value>Zürich\n<b></arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>2</arg_value>\n<arg_key>hours</arg_key>\n<arg_value>[6, 7.5]</arg_value>\n</tool_call>",
    "gemma4": '<|tool_call>call:weather{city:<|"|>Zürich\n<b><|"|>,days:2,hours:[6,7.5],zip:<|"|>8001<|"|>}'
    "<tool_call|>",
    "harmony": "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
    + json.dumps(ARGUMENTS, ensure_ascii=False)
    + "<|call|>",
}
# Qwen's template opens the thinking itself.
THINKING = {
    "qwen_xml": "{}\n</think>\n\n",
    "glm": "\n<think>{}</think>\n",
    "gemma4": "<|channel>thought\n{}\n<channel|>",
    "harmony": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
}
FINAL = {"harmony": "<|channel|>final<|message|>"}


class Scripted:
    def __init__(self, style, server, folder):
        self.style, self.server, self.folder = style, server, folder
        self.tokenizer, self.call = tiny_models.tokenizer_of(folder), CALLS[style]

    def thinking(self, thought):
        return THINKING[self.style].format(thought)

    def final(self, answer):
        return FINAL.get(self.style, "") + answer

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def says(self, text, once_it_has_read=None):
        """`once_it_has_read` maps a text in the prompt to what the model says instead."""
        lines = {"": text} | (once_it_has_read or {})
        script = [(self.ids(cue), [*self.ids(said), tiny_models.END]) for cue, said in lines.items()]
        (self.folder / "script.json").write_text(json.dumps(script))

    def improvises(self):
        (self.folder / "script.json").write_text("[]")


@contextmanager
def scripted(style, folder, *flags, context=4096, tokenizer_config=None, **generation):
    tiny_models.llama(folder, vocab_size=271, max_position_embeddings=context)
    tiny_models.edit_json(folder / "generation_config.json", **generation)
    tiny_models.edit_json(folder / "tokenizer_config.json", **tokenizer_config or {})
    shutil.copy(HERE / "templates" / f"{style}.jinja", folder / "chat_template.jinja")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    special, plain = TOKENS[style]
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(plain)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "script.json").write_text("[]")
    paths = filter(None, [str(HERE / "prompter"), os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "SCRIPT": folder / "script.json"}
    with Server(folder, *flags, env=variables) as server:
        yield Scripted(style, server, folder)

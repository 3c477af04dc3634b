"""Chat templates give the ids that transformers' renderer gives, wherever they are kept."""

import json
from pathlib import Path

import pytest

from harness import Server
from tiny_models import END, edit_json, tokenizer_of

# Python's string methods, whitespace control, namespaces, loop controls, `tojson` and training tags.
TEMPLATE = """\
{{- bos_token }}
{%- set state = namespace(turns=0) %}
{% if tools is not none or documents is not none %}UNEXPECTED{% endif %}
{{ 'a\\n\\nb\\n' | indent(2, first=true) }}{{ 'c\\n\\nd' | indent(blank=true) }}
{% for message in messages %}
    {% if message.role not in ['system', 'user', 'assistant'] %}
        {{ raise_exception('Unknown role: ' ~ message.role) }}
    {% elif message.content.startswith('#') %}
        {% continue %}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
<{{ message['role'].upper() }} {{ loop.index0 }} {{ loop.first }} {{ message.get('name') }}>
    {% if message.extra is defined %}
{{ message.extra | tojson }} {{ message.extra | tojson(indent=2) }} {{ message.extra.keys() | list }}
{{ message.extra | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}
    {% endif %}
    {% generation %}{{ message.content.split('</think>')[-1].lstrip('\\n') | trim }}{% endgeneration %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<ASSISTANT {{ state.turns }} of {{ strftime_now('%C') }}00>{% endif %}
"""
CONVERSATIONS = [
    [{"role": "user", "content": "  Grüße, <b>{{ 世界 }}</b> & 🙂\r\n"}],
    [
        {"role": "system", "content": "# skipped"},
        {
            "role": "user",
            "content": "Hi",
            "name": "first",
            "extra": {"z": [1, 2.5, None], "a": {"é<": True}, "e": []},
        },
        {"role": "assistant", "content": "<think>hm</think>\n\nHello"},
        {"role": "user", "content": ""},
    ],
    [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "One, two, "}],
]
CHAT = "/v1/chat/completions"


def assert_renders_as_transformers(server, tokenizer, messages, template):
    """The first token's log-probabilities are the same bits only if the prompts are the same."""
    continued = messages[-1]["role"] == "assistant"
    ids = tokenizer.apply_chat_template(
        messages,
        chat_template=template,
        add_generation_prompt=not continued,
        continue_final_message=continued,
    )["input_ids"]
    reply = server.ok(CHAT, {"messages": messages, "max_tokens": 1, "temperature": 0, "logprobs": True})
    assert reply["usage"]["prompt_tokens"] == len(ids), tokenizer.decode(ids)
    expected = server.complete(ids, 1)["logprobs"]["token_logprobs"]
    assert [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]] == expected


def test_a_template_in_its_own_file_as_windows_saves_it(own_llama):
    tokenizer = tokenizer_of(own_llama)
    (own_llama / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    with Server(own_llama) as server:
        for messages in CONVERSATIONS:
            assert_renders_as_transformers(server, tokenizer, messages, TEMPLATE)
        parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
        asked = [
            {"messages": [{"role": "user", "content": content}], "seed": 1, "max_tokens": 9}
            for content in (parts, "Hel\nlo")
        ]
        assert server.ok(CHAT, asked[0])["choices"] == server.ok(CHAT, asked[1])["choices"]
        refused = server.request(CHAT, {"messages": [{"role": "narrator", "content": "Hi"}]})
        assert (refused.status, refused.json["error_type"]) == (422, "template_error")
        assert "Unknown role: narrator" in refused.json["error"]["message"]


@pytest.mark.parametrize("flag", ["--chat-template", "--tokenizer-config-path"])
def test_a_flag_replaces_the_models_template(llama, tmp_path, flag):
    template, path = "{{ bos_token }}Q: {{ messages[-1].content }} A:", tmp_path / "own"
    for_tools = (Path(__file__).with_name("templates") / "qwen.jinja").read_text()
    named = [{"name": "tool_use", "template": for_tools}, {"name": "default", "template": template}]
    config = {"chat_template": named, "bos_token": {"content": "<s>"}}
    # As PowerShell saves it.
    path.write_text(template if flag == "--chat-template" else json.dumps(config), encoding="utf-16")
    with Server(llama, flag, path) as server:
        assert_renders_as_transformers(server, tokenizer_of(llama), CONVERSATIONS[0], template)
        with_tools = server.ok(
            "/chat_tokenize", {"messages": CONVERSATIONS[0], "tools": [{"function": {"name": "f"}}]}
        )
        assert ("<tools>" in with_tools["templated_text"]) == (flag == "--tokenizer-config-path")


def test_no_template_is_made_up_and_every_declared_end_id_counts(own_llama):
    edit_json(own_llama / "tokenizer_config.json", chat_template=None)
    edit_json(own_llama / "generation_config.json", eos_token_id=[70, 71])
    edit_json(own_llama / "config.json", eos_token_id=72)
    with Server(own_llama) as server:
        refused = server.request(CHAT, {"messages": CONVERSATIONS[0]})
        assert refused.status == 422
        assert "--chat-template" in refused.json["error"]["message"]
        for token in (70, 71, 72, END):
            choice = server.complete("Hi", 3, ignore_eos=False, logit_bias={str(token): 100})
            assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([token], "", "stop")

"""Chats with reasoning, tool calls and options, under templates of the kinds that real checkpoints have."""

import pytest
import tiny

import interp
from interp.data.corpus import Corpus
from interp.data.encoder import Encoder
from interp.data.texts import load_documents

#: It writes reasoning only for turns after the last question, and can be told not to think, as Qwen3's does.
TEMPLATE = """
{%- if tools %}tools: {{ tools | map(attribute="name") | join }}[SEP]{% endif %}
{%- for m in messages %}
    {{- "[CLS]" + m.role + "\\n" }}
    {%- if m.role == "assistant" %}
        {%- set thought = m.reasoning_content or m.content.partition("<think>")[2].partition("</think>")[0] %}
        {%- if "user" not in messages[loop.index0:] | map(attribute="role") %}<think>{{ thought }}</think>{% endif %}
    {%- endif %}
    {{- m.content.rpartition("</think>")[2] }}
    {%- for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}
    {{- "[SEP]\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "[CLS]assistant\\n" }}{% if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""
ASK = {"role": "user", "content": "Who?"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": {"name": "find"}}]}


def encoder(template=TEMPLATE):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return Encoder(tokenizer, 512, tiny.VOCAB, causal=True)


def unit(row, template=TEMPLATE, **options):
    documents = load_documents(interp.read_texts([row], **options))
    return Corpus(documents, 512, None, False, None).tokenise(encoder(template)).units[0]


@pytest.mark.parametrize(
    ("turns", "written"),
    [
        ([{"role": "assistant", "content": "Mary", "reasoning_content": "Hm."}], "<think>Hm.</think>Mary[SEP]"),
        ([{"role": "assistant", "content": "<think>Hm.</think>Mary"}], "<think>Hm.</think>Mary[SEP]"),
        ([{"role": "assistant", "content": [{"type": "text", "text": "Mary"}]}], "<think></think>Mary[SEP]"),
        (
            [CALL, {"role": "tool", "content": "John"}, {"role": "assistant", "content": "John"}],
            '<think></think><call>{"name": "find"}</call>[SEP]<think></think>John[SEP]',
        ),
        (
            [{"role": "assistant", "content": "<think>A.</think>Mary"}, ASK, {"role": "assistant", "content": "John"}],
            "Mary[SEP]<think></think>John[SEP]",
        ),
    ],
)
def test_all_that_the_template_writes_for_the_assistant_is_scored(turns, written):
    found = unit([ASK, *turns], assistant_only=True)
    assert tiny.tokenizer().decode(found.tokens[found.scored]) == written


def test_a_template_gets_its_options_and_tools():
    row = {"messages": [ASK], "tools": [{"name": "find"}]}
    assert unit(row).text.startswith("tools: find[SEP]")
    assert unit([ASK], "{{ enable_thinking }}", chat_template_kwargs={"enable_thinking": False}).text == "False"
    assert encoder().chat([ASK], {"enable_thinking": False}, reply=True).endswith("assistant\n<think></think>")


def test_a_template_always_prints_the_same_date():
    template = "{{ strftime_now('%d %b %Y') if strftime_now is defined }}, {{ strftime_now('%B %-d, %H:%M') }}"
    assert unit([ASK], template).text == "26 Jul 2024, July 26, 00:00"

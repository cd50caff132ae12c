"""What clients send reaches each kind of template in the form that it needs."""

import pytest

from megarun import PromptError
from megarun.text import sandbox
from megarun.text.chat import render_chat
from support.markup import ByteTokenizer

USER = {"role": "user", "content": "Hi"}
CALLS = (
    "{% for c in m.tool_calls %}"
    "[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}"
)


def rendered(each_message, *messages, **variables):
    template = "{% for m in messages %}{{ m.role[0] }}:" + each_message + ";{% endfor %}"
    return render_chat(ByteTokenizer(template), list(messages), **variables)


def turn(*names, arguments="{}", content=None):
    calls = [{"id": f"call_{n}", "function": {"name": n, "arguments": arguments}} for n in names]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(name):
    return {"role": "tool", "tool_call_id": f"call_{name}", "content": name.upper()}


def system(text):
    return {"role": "system", "content": text}


def test_no_text_beside_calls_is_null_or_empty_as_the_template_needs():
    reads_text = "{{ m.content.strip() }}" + CALLS
    needs_null = "{% if m.content is none %}" + CALLS + "{% else %}{{ m.content }}{% endif %}"
    for template in (reads_text, needs_null):
        for content in (None, ""):
            assert rendered(template, USER, turn("f", content=content)) == "u:Hi;a:[f {}];"
    assert rendered(needs_null, USER, turn("f", content="So")) == "u:Hi;a:So;a:[f {}];"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *((empty, "") for empty in ("", " ", None, "null", "[]")),
        ('"{\\"a\\": 1}"', "a=1"),
        ('{"a": "cut', 'arguments={"a": "cut'),
    ],
)
def test_odd_arguments_reach_a_template_that_needs_an_object(arguments, shown):
    each = "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}"
    template = "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }} " + each
    text = rendered(template + "{% endfor %}", USER, turn("f", arguments=arguments))
    assert text == f"u:Hi;a:f {shown};"


def test_a_template_that_prints_arguments_gets_json():
    template = "{{ m.content }}" + CALLS.replace(" | tojson", "")
    assert '[f {"a": true}]' in rendered(template, USER, turn("f", arguments={"a": True}))


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result():
    template = "{{ m.content }}" + CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
    text = rendered(template, USER, turn("f", "g"), result("g"), result("f"))
    assert text == "u:Hi;a:[f {}];t:F;a:[g {}];t:G;"


def test_ids_get_the_length_that_the_template_insists_on():
    fitting = {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "function": {"name": "f"}}]}
    check = "{% for c in m.tool_calls %}{{ c.id if c.id | length == 9 else 1 / 0 }}{% endfor %}"
    text = rendered("{{ m.content }}{{ m.tool_call_id }}" + check + CALLS, turn("f"), result("f"))
    assert text == "a:renum0000[f {}];t:Frenum0000;"
    assert "a:abcdefghi[" in rendered("{{ m.content }}" + check + CALLS, fitting)


def test_system_messages_move_only_if_they_must():
    messages = [system("A"), system("B"), USER, turn(content="Yes"), system("C"), USER]
    assert rendered("{{ m.content }}", *messages) == "s:A;s:B;u:Hi;a:Yes;s:C;u:Hi;"
    for otherwise in ("1 / 0", "''"):
        template = f"{{{{ m.content if loop.first or m.role != 'system' else {otherwise} }}}}"
        assert rendered(template, *messages) == "s:A\n\nB;u:Hi;a:Yes;u:C\n\nHi;"


def test_a_function_without_a_description_gets_an_empty_one_if_it_must():
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert rendered("{{ '#' + tools[0].function.description }}", USER, tools=tools) == "u:#;"
    assert rendered("{{ tools[0].function | list }}", USER, tools=tools) == "u:['name'];"


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}"
        "{{ f(50) }}",
        "{% set n = namespace(s='a') %}"
        "{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% for a in range(99999) %}{{ 'a' * 9999 }}{% endfor %}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 99) }}",
    ],
)
def test_a_template_that_runs_away_fails_its_request(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    monkeypatch.setattr(sandbox, "MAX_CHARACTERS", 10**6)
    with pytest.raises(PromptError, match=r"ran for over|wrote over|too large"):
        render_chat(ByteTokenizer(template), [USER, turn("f")])


def test_a_template_may_change_only_its_own_lists():
    queue = "{% set ids = [] %}{{ ids.append(7) or '' }}{{ ids }} {{ ids.pop(0) }} {{ ids }}"
    assert [sandbox.render(queue, {}) for _ in range(2)] == ["[7] 7 []"] * 2
    with pytest.raises(Exception, match="unsafe"):
        sandbox.render("{{ messages.pop() }}", {"messages": [1]})

"""Agents' tool loops through the real proxy, with the official SDKs' streaming helpers."""

import json
from itertools import product

import pytest

from bench.provider import Answer, Raw, ToolCall, Wall
from tests.dialects import kit
from tests.dialects.kit import HELLO, TOOLS, gist

WEEK = 7 * 86400
SETTINGS = {"chat": {}, "messages": {"dialect": "anthropic"}, "responses": {"responses": True}}
ROUTES = [
    *product(("chat", "messages"), repeat=3),
    *product(["responses"], SETTINGS, SETTINGS),
]


def result_of(arguments):
    return f"rain in {arguments['city']}"


async def chat_turn(proxy, history):
    async with proxy.openai().chat.completions.stream(
        model="main", messages=history, tools=TOOLS["chat"]
    ) as stream:
        reply = await stream.get_final_completion()
    message = reply.choices[0].message
    history.append(message)
    for call in message.tool_calls or ():
        history.append(
            {"role": "tool", "tool_call_id": call.id, "content": result_of(call.function.parsed_arguments)}
        )
    return reply


async def responses_turn(proxy, history):
    options = {"model": "main", "input": history, "tools": TOOLS["responses"], "store": False}
    async with proxy.openai().responses.stream(**options) as stream:
        reply = await stream.get_final_response()
    history += reply.output
    for item in reply.output:
        if item.type == "function_call":
            output = result_of(json.loads(item.arguments))
            history.append({"type": "function_call_output", "call_id": item.call_id, "output": output})
    return reply


async def messages_turn(proxy, history):
    options = {"model": "main", "messages": history, "tools": TOOLS["messages"], "max_tokens": 500}
    async with proxy.anthropic().messages.stream(**options) as stream:
        reply = await stream.get_final_message()
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": result_of(block.input)}
        for block in reply.content
        if block.type == "tool_use"
    ]
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return reply


TURNS = {"chat": chat_turn, "responses": responses_turn, "messages": messages_turn}


def exchanges(call):
    """The arguments of each tool call in a provider's request, with the result that names its id."""
    made, results = {}, {}
    for item in call.body.get("messages") or call.body["input"]:
        content = item.get("content")
        for part in [item, *(item.get("tool_calls") or ()), *(content if isinstance(content, list) else ())]:
            if arguments := part.get("input") or part.get("function", part).get("arguments"):
                given = json.loads(arguments) if isinstance(arguments, str) else arguments
                made[part.get("call_id") or part["id"]] = given
            elif call_id := part.get("tool_call_id") or part.get("tool_use_id") or part.get("call_id"):
                result = part.get("content") or part["output"]
                results[call_id] = result if isinstance(result, str) else result[0]["text"]
    return [(arguments, results[call_id]) for call_id, arguments in made.items()]


@pytest.mark.parametrize(("caller", "first", "second"), ROUTES)
async def test_five_turns_with_a_weekly_wall_at_the_third(provider, tidegate, caller, first, second):
    places = [[{"city": f"Oslo {turn}"}, {"city": f"Łódź {turn}"}] for turn in range(4)]
    answers = [Answer("Looking.", tuple(ToolCall("weather", each) for each in pair)) for pair in places]
    answers.append(Answer("Take an umbrella."))
    a, b = await provider(), await provider()
    a.script(*answers[:2], Wall(WEEK))
    b.script(*answers[2:])
    proxy = await tidegate(a, b, providers={"a": SETTINGS[first], "b": SETTINGS[second]})

    history = [*HELLO]
    for answer in answers:
        heard = gist(caller, await TURNS[caller](proxy, history))
        assert heard[:2] == (answer.text, [(call.name, call.arguments) for call in answer.tool_calls])

    assert heard.stop == {"chat": "stop", "responses": "completed", "messages": "end_turn"}[caller]
    assert ([call.api for call in a.calls], [call.api for call in b.calls]) == ([first] * 3, [second] * 3)
    assert exchanges(b.calls[-1]) == [(each, result_of(each)) for pair in places for each in pair]
    for call in (*a.calls, *b.calls):
        if call.api != caller:
            kit.check_request(call.api, call.body)


@pytest.mark.parametrize("caller", ["messages", "responses"])
async def test_signed_thinking_stays_with_its_issuer_until_a_wall(provider, tidegate, caller):
    signature = "signed-by-a" * 20
    thinking = [
        {"type": "thinking", "thinking": "Hm", "signature": ""},
        {"type": "signature_delta", "signature": signature},
    ]
    call = [
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {}},
        {"type": "input_json_delta", "partial_json": '{"city": "Oslo"}'},
    ]
    events = b"".join(kit.message_stream(thinking, call, stop="tool_use", usage={"input_tokens": 1}))
    a, b = await provider(), await provider()
    a.script(Raw(200, events, {"content-type": "text/event-stream"}), Wall(WEEK))
    proxy = await tidegate(a, b, providers=dict.fromkeys("ab", SETTINGS["messages"]))

    history = [*HELLO]
    await TURNS[caller](proxy, history)
    assert gist(caller, await TURNS[caller](proxy, history)).text

    assert signature.encode() in a.calls[1].raw
    assert [block["type"] for block in b.calls[0].body["messages"][1]["content"]] == ["tool_use"]


async def test_a_call_that_no_target_can_carry_is_refused_with_the_reason(provider, tidegate):
    sim = await provider()
    proxy = await tidegate(sim, providers={"a": SETTINGS["messages"]})
    answer = await proxy.ask(n=2)
    assert (answer.status, sim.calls) == (400, []) and "`n`" in answer.error["message"]

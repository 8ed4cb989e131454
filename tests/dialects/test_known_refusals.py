"""What providers and models are known to refuse, or to need."""

import pytest

from proxy.dialects.base import Uncarriable
from proxy.dialects.exchange import prepare
from proxy.providers.presets import PRESETS
from tests.dialects import kit
from tests.dialects.kit import TOOLS


def sent(api, preset, model="m", **fields):
    return kit.body_of(prepare(kit.request(api, **fields), PRESETS[preset].wire, model))


@pytest.mark.parametrize(
    ("preset", "model", "effort"),
    [
        ("openai", "gpt-5.2", "low"),
        ("openai", "gpt-5.4-mini", None),
        ("openai", "gpt-5.6-terra", "none"),
        ("azure", "gpt-6-sol", "none"),
        ("openrouter", "openai/gpt-6-astra", None),
    ],
)
def test_tools_go_with_the_effort_that_chat_allows(preset, model, effort):
    asked = {"output_config": {"effort": "low"}}
    assert sent("messages", preset, model, **asked)["reasoning_effort"] == "low"
    assert sent("messages", preset, model, tools=TOOLS["messages"], **asked).get("reasoning_effort") == effort


def test_a_model_with_no_tools_in_chat_is_skipped():
    with pytest.raises(Uncarriable, match="only by the Responses API"):
        sent("messages", "openai", "gpt-6-astra", tools=TOOLS["messages"])


@pytest.mark.parametrize("model", ["claude-fable-5-1", "claude-opus-5-5", "claude-sonnet-5-5"])
def test_a_model_that_cannot_be_forced_is_skipped_only_when_forced(model):
    assert sent("chat", "anthropic", model, tools=TOOLS["chat"])["tool_choice"] == {"type": "auto"}
    with pytest.raises(Uncarriable, match="made to call a tool"):
        sent("chat", "anthropic", model, tools=TOOLS["chat"], tool_choice="required")


@pytest.mark.parametrize("model", ["claude-fable-5", "claude-opus-5-20260701", "claude-opus-4-5"])
def test_earlier_models_can_be_forced(model):
    body = sent("chat", "anthropic", model, tools=TOOLS["chat"], tool_choice="required")
    assert body["tool_choice"] == {"type": "any"}


@pytest.mark.parametrize(
    ("preset", "kept"),
    [
        ("mistral", {"prompt_cache_key", "frequency_penalty"}),
        ("fireworks", {"prompt_cache_key", "frequency_penalty", "seed"}),
        ("groq", {"frequency_penalty", "seed"}),
        ("vertex", {"frequency_penalty", "seed"}),
        ("gemini", set()),
    ],
)
def test_a_strict_provider_gets_the_hints_that_it_takes(preset, kept):
    hints = {"prompt_cache_key": "k", "prompt_cache_options": {}, "frequency_penalty": 0.1, "seed": 1}
    assert sent("chat", preset, **hints).keys() & hints == kept


def test_groq_is_skipped_for_several_choices():
    assert "n" not in sent("chat", "groq", n=1)
    with pytest.raises(Uncarriable, match="`n`"):
        sent("chat", "groq", n=2)


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_with_tools_every_past_answer_carries_reasoning_content(api):
    history = [*kit.HELLO, {"role": "assistant", "content": "Hi"}, *kit.HELLO]
    assert sent(api, "deepseek", messages=history)["messages"] == history
    asked, answered, _ = sent(api, "deepseek", messages=history, tools=TOOLS[api])["messages"]
    assert answered["reasoning_content"] == "" and "reasoning_content" not in asked

"""What is known of each provider. Its API is the base URL plus `/chat/completions` or `/messages`."""

from proxy.core.wire import Wire
from proxy.providers.types import Preset

GENERIC = Preset()

# Fields that only OpenAI's own service reads, and that a strict server refuses.
_OPENAI_ONLY = ("store", "metadata", "safety_identifier", "prompt_cache_options", "prompt_cache_retention")
_NO_CACHE_KEY = (*_OPENAI_ONLY, "prompt_cache_key")  # Mistral and Fireworks find their caches by it
_CLASSIC = Wire(output_cap="max_tokens", developer_role=False)
_GOOGLE = (*_NO_CACHE_KEY, "logit_bias", "verbosity")

_ALL = (
    Preset(
        name="openai",
        base_url="https://api.openai.com/v1",
        key_variables=("OPENAI_API_KEY",),
        wire=Wire(responses=True, output_cap="max_completion_tokens"),
        charging="larger",
        price_id="openai",
    ),
    Preset(
        name="azure",
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
        wire=Wire(responses=True, output_cap="max_completion_tokens"),
        charging="sum",
        price_id="azure",
    ),
    Preset(
        name="anthropic",
        base_url="https://api.anthropic.com/v1",
        key_variables=("ANTHROPIC_API_KEY",),
        key_header="x-api-key",
        wire=Wire(dialect="anthropic"),
        cache_reads_count=False,
        price_id="anthropic",
    ),
    Preset(
        name="gemini",
        base_url="https://generativelanguage.googleapis.com/v1beta/openai",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        wire=Wire(refused_fields=(*_GOOGLE, "frequency_penalty", "seed"), thought_signatures=True),
        charging="input",
        timezone="America/Los_Angeles",
        price_id="google",
    ),
    Preset(
        name="vertex",
        key_variables=("VERTEX_ACCESS_TOKEN",),
        wire=Wire(refused_fields=_GOOGLE, thought_signatures=True),
        timezone="America/Los_Angeles",
        probe="off",
        price_id="google",
    ),
    Preset(
        name="groq",
        base_url="https://api.groq.com/openai/v1",
        key_variables=("GROQ_API_KEY",),
        wire=Wire(
            refused_fields=(*_NO_CACHE_KEY, "n", "logprobs", "top_logprobs", "logit_bias", "verbosity")
        ),
        charging="reserved",
        cache_reads_count=False,
        price_id="groq",
        request_period=86400.0,
    ),
    Preset(
        name="openrouter",
        base_url="https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        probe_path="key",  # its listing is public, so it would not test the key
        price_id="openrouter",
    ),
    Preset(
        name="mistral",
        base_url="https://api.mistral.ai/v1",
        key_variables=("MISTRAL_API_KEY",),
        wire=Wire(
            output_cap="max_tokens",
            developer_role=False,
            refused_fields=(
                *_OPENAI_ONLY,
                *("user", "seed", "service_tier", "logprobs", "top_logprobs", "logit_bias", "verbosity"),
            ),
            stream_usage=False,
            tool_call_ids="nine_alphanumerics",
        ),
        price_id="mistral",
    ),
    Preset(
        name="cerebras",
        base_url="https://api.cerebras.ai/v1",
        key_variables=("CEREBRAS_API_KEY",),
        wire=Wire(output_cap="max_completion_tokens", developer_role=False, refused_fields=_NO_CACHE_KEY),
        charging="reserved",
        price_id="cerebras",
    ),
    Preset(
        name="together",
        base_url="https://api.together.ai/v1",
        key_variables=("TOGETHER_API_KEY",),
        wire=_CLASSIC,
        price_id="together",
        request_period=1.0,
    ),
    Preset(
        name="fireworks",
        base_url="https://api.fireworks.ai/inference/v1",
        key_variables=("FIREWORKS_API_KEY",),
        wire=Wire(output_cap="max_tokens", developer_role=False, refused_fields=_OPENAI_ONLY),
        price_id="fireworks",
    ),
    Preset(
        name="deepseek",
        base_url="https://api.deepseek.com/v1",
        key_variables=("DEEPSEEK_API_KEY",),
        wire=Wire(output_cap="max_tokens", developer_role=False, reasoning_content=True),
        price_id="deepseek",
    ),
    Preset(
        name="xai",
        base_url="https://api.x.ai/v1",
        key_variables=("XAI_API_KEY",),
        wire=Wire(responses=True),
        probe_path="api-key",
        price_id="x-ai",
    ),
    Preset(
        name="moonshot",
        base_url="https://api.moonshot.ai/v1",
        key_variables=("MOONSHOT_API_KEY",),
        wire=Wire(developer_role=False, reasoning_content=True),
        charging="reserved",
        price_id="moonshotai",
    ),
    Preset(
        name="zai",
        base_url="https://api.z.ai/api/paas/v4",
        key_variables=("ZAI_API_KEY",),
        wire=_CLASSIC,
        timezone="Asia/Shanghai",
        price_id="zai",
    ),
    Preset(
        name="minimax",
        base_url="https://api.minimax.io/anthropic/v1",
        key_variables=("MINIMAX_API_KEY",),
        key_header="x-api-key",
        wire=Wire(dialect="anthropic"),
        price_id="minimax",
    ),
    Preset(
        name="bedrock",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        charging="reserved",
        cache_reads_count=False,
        price_id="aws",
    ),
    Preset(name="ollama", base_url="http://127.0.0.1:11434/v1", local=True, wire=_CLASSIC),
    Preset(name="vllm", base_url="http://127.0.0.1:8000/v1", local=True, wire=Wire(developer_role=False)),
    Preset(name="llamacpp", base_url="http://127.0.0.1:8080/v1", local=True, wire=_CLASSIC),
)

PRESETS: dict[str, Preset] = {preset.name: preset for preset in _ALL}

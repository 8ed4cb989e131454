"""The variables that lead a command's SDK to the proxy."""

from collections.abc import Mapping
from urllib.parse import quote

PLACEHOLDER = "tidegate"
# By dialect. The first is the one that is filled in.
CREDENTIALS = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
}


def environment_for(
    inherited: Mapping[str, str], url: str, key: str, job: str, run: str, own_keys: Mapping[str, str]
) -> dict[str, str]:
    """`own_keys` names the dialects in which the proxy passes on the command's own credentials."""
    root = f"{url}/jobs/{quote(job, safe='')}/runs/{run}"
    environment = dict(inherited) | {
        "OPENAI_BASE_URL": f"{root}/v1",
        "OPENAI_API_BASE": f"{root}/v1",  # what LangChain, LiteLLM and Aider read
        "ANTHROPIC_BASE_URL": root,
        "TIDEGATE_URL": url,
        "TIDEGATE_JOB": job,
        "TIDEGATE_RUN": run,
    }
    for dialect, names in CREDENTIALS.items():
        use = own_keys.get(dialect)
        # Where they are needed and none is set, the command has a login of its own, which a key would hide.
        if use == "needed" or (use and any(name in inherited for name in names)):
            if key:
                headers = f"{dialect.upper()}_CUSTOM_HEADERS"
                environment[headers] = f"{inherited.get(headers, '')}\nx-tidegate-key: {key}".lstrip()
        else:
            environment[names[0]] = key or PLACEHOLDER
    return environment

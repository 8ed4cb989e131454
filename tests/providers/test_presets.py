from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from genai_prices.data import providers

from proxy.providers.presets import PRESETS


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_a_preset_is_complete_and_documented(preset):
    assert ZoneInfo(preset.timezone)
    assert f"| `{preset.name}` |" in (Path(__file__).parents[2] / "docs/providers.md").read_text("utf-8")
    if preset.local:
        assert preset.base_url.startswith("http://127.0.0.1:")
    else:
        assert preset.key_variables
        assert preset.price_id in {provider.id for provider in providers}
        assert preset.base_url is None or (
            preset.base_url.startswith("https://") and preset.base_url[-1] != "/"
        )

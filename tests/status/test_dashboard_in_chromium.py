import asyncio
import os
from unittest.mock import patch
from urllib.parse import quote

import pytest

from bench.provider import Error, Wall, faults
from tests.status import chromium

OPS, CI = "ops-key-0123456789", "ci-key-0123456789"
HTML = "<img src=x onerror=alert(1)>"


class Page:
    """Selenium blocks, and the proxy runs on this thread."""

    def __init__(self, driver):
        self.driver = driver

    async def open(self, proxy, path="/dashboard", width=1280, scheme="light"):
        await asyncio.to_thread(chromium.emulate, self.driver, width, 800, scheme)
        await asyncio.to_thread(self.driver.get, proxy.url + path)

    async def value(self, expression):
        return await asyncio.to_thread(self.driver.execute_script, f"return {expression}")

    async def text(self, selector="body"):
        return await self.value(f"document.querySelector('{selector}').innerText")

    async def shows(self, words, selector="body"):
        for _ in range(300):
            if words in (text := await self.text(selector)):
                return
            await asyncio.sleep(0.05)
        pytest.fail(f"{words!r} is not in {text!r}")

    async def click(self, selector):
        await asyncio.to_thread(lambda: self.driver.find_element("css selector", selector).click())

    async def type(self, selector, text):
        await asyncio.to_thread(lambda: self.driver.find_element("css selector", selector).send_keys(text))


@pytest.fixture(scope="module")
def driver():
    if not chromium.is_installed():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium or chromedriver is not installed")
    with patch.dict(os.environ, chromium.VARIABLES):
        driver = chromium.start()
    with driver:
        yield driver


@pytest.fixture
def page(driver):
    yield Page(driver)
    driver.get("about:blank")
    # A refused or unanswered request is part of some tests. A script's error or a breach of policy is not.
    assert [line for line in driver.get_log("browser") if line["source"] != "network"] == []


async def test_an_eviction_appears_and_the_button_releases_it(provider, tidegate, page):
    first, second = await provider(), await provider()
    proxy = await tidegate(first, second, jobs={"daily": {"schedule": "0 9 * * *", "limits": {"rpd": 4}}})
    await page.open(proxy)
    await page.shows("Every target is ready")
    first.script(Wall(3 * 86400))
    await proxy.ask(headers={"x-tidegate-job": "daily"})
    await page.shows("Route main is running on a fallback")
    holds = await page.text("#holds")
    assert all(
        words in holds for words in ("usage limit has been reached", "back in 3 d", "main → b/model-b")
    )
    assert "3 of 4 requests / day" in await page.text("#limits")
    assert "1 by fallback" in await page.text("#charts")

    await page.click("#holds button")
    await page.shows("Every target is ready")
    assert (await proxy.ask()).target == "a/model-a"
    fetched = await page.value("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert set(fetched) == {f"{proxy.url}/status", f"{proxy.url}/release?target=a"}


async def test_a_short_pause_says_when_it_ends_and_a_failed_job_says_why(provider, tidegate, page):
    sim = await provider()
    proxy = await tidegate(sim, jobs={"daily": {"route": "main"}})
    for word in ("", "&starts=1&status=3"):
        await proxy.post(f"/runs/next?job=daily&run=r1{word}")
    sim.script(faults.throttle(200))
    await proxy.ask(headers={"x-tidegate-max-wait": "0"})
    await page.open(proxy)
    await page.shows("Back\xa0in", "#verdict")
    await page.shows("exit status 3", "#jobs")


async def test_names_stay_text_and_long_ones_fit_a_phone(provider, tidegate, page):
    sim = await provider()
    proxy = await tidegate(sim)
    target = f"a/{HTML}&target=b#{'w' * 150}"
    sim.fail(Error(404, f"</p><script>alert(1)</script>{'w' * 200}", "model_not_found"))
    await proxy.ask(target, path=f"/jobs/{quote(HTML + 'w' * 90)}/v1/chat/completions")
    proxy.service.reload_error = HTML
    await page.open(proxy, "/dashboard/", width=360)
    await page.shows("<script>alert(1)</script>", "#holds")
    for panel in ("#holds", "#targets", "#jobs", "#warnings", "#verdict"):
        assert HTML in await page.text(panel)
    assert await page.value("document.querySelectorAll('main img, main script').length") == 0
    assert await page.value("document.documentElement.scrollWidth") == 360
    await page.click("#holds button")
    await page.shows("Every target is ready")


async def test_signing_in_takes_an_admins_key(provider, tidegate, page):
    proxy = await tidegate(await provider(), clients={"ci": {"key": CI}, "ops": {"key": OPS, "admin": True}})
    await proxy.post("/hold?target=a&for=1h", headers={"x-api-key": OPS})
    await page.open(proxy)
    await page.shows("Sign in")
    for key, refusal in ((CI, "not an admin's"), ("ключ", "ASCII"), ("wrong", "not an admin's")):
        await page.type("#key", f"{key}\n")
        await page.shows(refusal)
    await page.type("#key", f"{OPS}\n")
    await page.shows("held by hand")
    await page.open(proxy)
    await page.shows("held by hand")
    await page.click("#holds button")
    await page.shows("Every target is ready")
    assert await page.value("[location.search, document.cookie, localStorage.length]") == ["", "", 0]

    await page.click("#sign-out")
    await page.shows("Sign in")
    assert "model-a" not in await page.value("document.documentElement.textContent")
    assert await page.value("sessionStorage.length") == 0


async def test_the_theme_follows_the_system_until_it_is_chosen(provider, tidegate, page):
    proxy, colour = await tidegate(await provider()), "getComputedStyle(document.body).backgroundColor"
    await page.open(proxy)
    light = await page.value(colour)
    await page.open(proxy, scheme="dark")
    assert await page.value(colour) != light
    await page.click("#theme")
    await page.open(proxy, scheme="dark")
    assert await page.value(colour) == light


async def test_many_targets_are_cut_short_and_a_silent_proxy_is_shown(provider, tidegate, page, stack):
    proxy = await tidegate(await provider(), routes={f"r{n}": {"targets": [f"a/m{n}"]} for n in range(40)})
    await proxy.post("/hold?target=a/m39&for=1h")
    await page.open(proxy)
    await page.shows("Show 29 more", "#targets")
    assert "a/m39" in await page.text("#targets tbody tr")
    await page.click("#targets button")
    await page.shows("a/m38", "#targets")
    await page.type("#filter", "M17")
    assert await page.value("document.querySelectorAll('#targets tbody tr').length") == 1
    await stack.aclose()
    await page.shows("No answer since")


async def test_the_policy_allows_only_the_pages_own_code(provider, tidegate):
    policy = (await (await tidegate(await provider())).get("/dashboard")).headers["content-security-policy"]
    sources = {name: rest for name, *rest in map(str.split, policy.split(";"))}
    assert sources["default-src"] == sources["frame-ancestors"] == ["'none'"]
    assert all(source.startswith("'sha256-") for source in sources["script-src"] + sources["style-src"])

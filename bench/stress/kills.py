"""`kill -9` at random moments, while holds are announced and caps are spent."""

import asyncio
import random
from collections import Counter
from itertools import count

from bench.provider import SimProvider, Wall
from bench.provider.prompt import read_prompt
from bench.rig import tidegate
from bench.rig.plan import KEY, Gateway
from bench.rig.process import RigError
from bench.stress.kit import Finding, Json, Trial, chat_body

LONGEST_LIFE = 0.4
CALLS_A_LIFE = 20  # that the caps allow: they run out about two thirds of the way through
RECHECKED = 5
OUTPUT = 8
PRICE = 100.0  # USD a million tokens


async def kills(trial: Trial) -> list[Finding]:
    """The proxy is killed 100 times: the store opens, no announced hold is lost, and no cap is passed."""
    chance, lives = random.Random(trial.seed), trial.scaled(100)
    most_calls = lives * CALLS_A_LIFE
    most_usd = most_calls * 20 * PRICE / 1e6
    told: list[str] = []
    failed_starts = 0
    async with (
        SimProvider(latency=0.01, output_tokens=OUTPUT) as counted,
        SimProvider(latency=0.01, output_tokens=OUTPUT) as paid,
        SimProvider() as walled,
    ):
        walled.fail(Wall(3 * 86400))
        priced = {"sim": {"price": {"input": PRICE, "output": PRICE}}}
        config: Json = {
            "state": str(trial.site.file(".db")),
            "providers": {
                "counted": {
                    "base_url": counted.url,
                    "keys": KEY,
                    "limits": {"requests": f"{most_calls}/24h"},
                },
                "paid": {
                    "base_url": paid.url,
                    "keys": KEY,
                    "limits": {"usd": f"{most_usd:f}/24h"},
                    "models": priced,
                },
                "walled": {"base_url": walled.url, "keys": "caller"},
            },
        }
        keys = (f"key-number-{number}" for number in count())

        async def spend(gateway: Gateway, model: str) -> None:
            while True:
                await trial.call(gateway, chat_body(model, max_tokens=OUTPUT))
                await asyncio.sleep(0.01)

        async def is_held(gateway: Gateway, key: str) -> bool:
            ending = await trial.call(gateway, chat_body("walled/sim"), authorization=f"Bearer {key}")
            return ending.status == 429

        async def meet_walls(gateway: Gateway) -> None:
            for key in keys:
                if await is_held(gateway, key):
                    told.append(key)
                await asyncio.sleep(chance.uniform(0, LONGEST_LIFE / 4))

        for life in range(lives + 1):
            try:
                async with tidegate.serve(config, trial.site) as gateway:
                    # A call by a key whose hold was lost would reach the provider again.
                    for key in told if life == lives else told[-RECHECKED:]:
                        await is_held(gateway, key)
                    if life == lives:
                        break
                    work = [spend(gateway, model) for model in ("counted/sim", "paid/sim") * 3]
                    tasks = [asyncio.create_task(each) for each in (*work, meet_walls(gateway))]
                    await asyncio.sleep(chance.uniform(0, LONGEST_LIFE))
                    await gateway.process.kill()
                    for task in tasks:
                        task.cancel()
            except RigError:
                failed_starts += 1
    usd = sum(read_prompt(call.body).tokens + OUTPUT for call in paid.calls) * PRICE / 1e6
    lost = sum(times > 1 for times in Counter(call.key for call in walled.calls).values())
    return [
        Finding("kills", lives),
        Finding("starts that failed", failed_starts, at_most=0),
        Finding("holds announced", len(told), at_least=1),
        Finding("of them, lost", lost, at_most=0),
        Finding("calls made, of the cap", 100 * len(counted.calls) / most_calls, "%", 100),
        Finding("USD spent, of the cap", 100 * usd / most_usd, "%", 100),
    ]

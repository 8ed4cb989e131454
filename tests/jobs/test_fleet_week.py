"""The bench's fleet week, at its smallest."""

import json

from click.testing import CliRunner

from bench.fleet.command import fleet


def test_all_six_deliver_on_each_of_seven_days_and_only_real_trouble_is_told(tmp_path):
    result = CliRunner().invoke(fleet, ["--calls", "4", "--out", str(tmp_path)], catch_exceptions=False)
    assert result.exit_code == 0
    [folder] = tmp_path.iterdir()
    alone, tuned, proxied = json.loads((folder / "results.json").read_text())["results"]

    def days_with_a_miss(week):
        return {slot["day"] for slot in week["slots"] if not slot["delivered"]}

    assert [days_with_a_miss(week) for week in (alone, tuned, proxied)] == [set(range(7)), {2, 4}, set()]
    assert (len(proxied["slots"]), proxied["backfilled"]) == (42, [160] * 7)
    told = [notice["event"] for notice in proxied["notices"] if notice["jobs"] != ["backfill"]]
    assert told == ["held", "recovered", "down", "recovered"]
    assert "42 of 42" in result.output
    assert (folder / "fleet-week.png").read_bytes().startswith(b"\x89PNG")

"""The limit and the card that `replay --smallest` recommends."""

import json
import re
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from gpualloc import Pool, traces
from gpualloc.cli import main
from gpualloc.traces._replay import recommended, smallest

MIB, GIB = 1 << 20, 1 << 30
BUNDLED = Path(traces.__file__).with_name("cupy_analytics.csv.xz")

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture
def replay(capsys):
    def replay(*options, nbytes=GIB, outside=""):
        Path("trace.csv").write_text(f"Action,Pointer,Size,Stream,Outside\nallocate,0x10,{nbytes},0,{outside}\n")
        assert main(["replay", "trace.csv", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return replay


@pytest.mark.parametrize(("outside", "expected"), [("", 800 * MIB), (500 * MIB, 500 * MIB), (3 * GIB, 3 * GIB)])
def test_the_card_adds_the_outside_memory_or_an_allowance(replay, outside, expected):
    result = replay("--smallest", outside=outside)
    assert GIB == result["smallest_limit_bytes"] < result["recommended_limit_bytes"] <= 1.12 * GIB
    assert result["recommended_card_bytes"] - result["recommended_limit_bytes"] == result["outside_bytes"] == expected


def test_other_processes_are_not_the_jobs_need(replay, capsys):
    alone, shared = (replay("--smallest", nbytes=7 * GIB, outside=outside) for outside in ("", 54 * GIB))
    assert shared["recommended_card_bytes"] == alone["recommended_card_bytes"] < 9 * GIB
    assert any("another 53.22 GiB" in note and "other processes" in note for note in shared["notes"])
    assert not any("only without" in note for note in replay("--simulate", "9GiB", outside=54 * GIB)["notes"])
    assert main(["report", "trace.csv", "--json"]) == 0
    others, need = json.loads(capsys.readouterr().out)["findings"][-2:]
    assert others.startswith("Another 53.22 GiB") and "needs room for 800.00 MiB" in need


def test_a_failed_run_gets_no_recommendation_but_the_way_to_one(make_sim, capsys):
    def job(path, **settings):
        pool = Pool(make_sim("4GiB"), **settings)
        with pool.record(path), suppress(MemoryError), ExitStack() as blocks:
            for _ in range(6):
                blocks.enter_context(pool.allocate(32 * MIB))

    def ask(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    job("failed.csv", limit=100 * MIB)
    advice = ask("replay", "failed.csv", "--smallest")
    assert advice["at_least"] and advice["recommended_limit_bytes"] is advice["recommended_card_bytes"] is None
    [spill] = re.findall(r"cannot size the job.*`gpualloc run --spill (\w+) --record", str(advice["notes"]))
    findings = str(ask("report", "failed.csv")["findings"])
    assert f"gpualloc run --spill {spill} " in findings and "--smallest" not in findings

    with pytest.warns(RuntimeWarning, match="has spilled"):
        job("whole.csv", limit=100 * MIB, spill=spill)
    job("sized.csv", limit=ask("replay", "whole.csv", "--smallest")["recommended_limit_bytes"])
    sized = traces.load("sized.csv")
    assert (sized.failed_request, sized.peak_live_bytes) == (None, 192 * MIB)


@pytest.mark.parametrize(("card", "warns"), [("1500MiB", True), ("1600MiB", False)])
def test_a_card_with_no_room_for_the_outside_memory_gets_a_note(replay, card, warns):
    notes = replay("--simulate", card, outside=500 * MIB)["notes"]
    assert ["only without the 500.00 MiB outside the pool" in note for note in notes] == [True] * warns


def test_the_limit_holds_in_orders_that_did_not_help_to_choose_it(make_sim):
    trace, device = traces.load(BUNDLED), make_sim("80GiB")
    limit = recommended.recommended_limit(trace, smallest.smallest_limit(trace, device))
    assert limit <= 1.12 * trace.peak_live_bytes
    assert all(smallest.completes(trace, Pool(device, limit=limit), recommended.reordering(n)) for n in range(10, 20))


def test_the_limit_rises_until_every_order_completes(replay, monkeypatch):
    monkeypatch.setattr(recommended, "completes", lambda trace, pool, change: not change or pool.limit > 1.2 * GIB)
    assert 1.2 * GIB < replay("--smallest")["recommended_limit_bytes"] < 1.22 * GIB


def test_reordering_moves_frees_only_among_themselves():
    events = traces.load(BUNDLED)._stored(0, None)
    reordered = recommended.reordering(1)(events)
    is_allocation = events["action"] == traces.ALLOCATE
    assert (reordered != events).any() and (reordered[is_allocation] == events[is_allocation]).all()
    assert (np.sort(reordered, order="line") == events).all()
    before = np.searchsorted(events["line"][is_allocation], [events["line"], reordered["line"]])
    assert (before[0] == before[1]).all()

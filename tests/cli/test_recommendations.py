"""The limit and the card that `replay --smallest` recommends."""

import json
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


@pytest.mark.parametrize(("outside", "expected"), [("", 800 * MIB), (500 * MIB, 500 * MIB)])
def test_the_card_adds_the_outside_memory_or_an_allowance(replay, outside, expected):
    result = replay("--smallest", outside=outside)
    assert GIB == result["smallest_limit_bytes"] < result["recommended_limit_bytes"] <= 1.12 * GIB
    assert result["recommended_card_bytes"] - result["recommended_limit_bytes"] == result["outside_bytes"] == expected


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

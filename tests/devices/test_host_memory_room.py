"""How much may be pinned, read from files laid out as Linux lays them out."""

import os

import pytest
from support import GIB, MIB

from gpualloc.devices.host_memory import pinnable_under

MACHINE = {"proc/meminfo": f"MemTotal: {256 * MIB} kB\nMemFree: 4 kB\nMemAvailable:   {200 * MIB} kB\n"}


@pytest.fixture
def room(tmp_path):
    def read(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return pinnable_under(os.fsencode(tmp_path))

    return read


def group(folder, limit, usage, cache=0):
    folder = f"sys/fs/cgroup/{folder}"
    stat = f"anon 1\ninactive_file {cache // 4}\nactive_file {cache - cache // 4}"
    return {f"{folder}/memory.max": limit, f"{folder}/memory.current": usage, f"{folder}/memory.stat": stat}


def test_the_machine_keeps_a_gibibyte(room):
    assert room(MACHINE | {"proc/self/cgroup": "0::/job"} | group("job", "max", 5)) == 199 * GIB


def test_a_containers_limit_counts_less_its_file_cache(room):
    assert room(MACHINE | {"proc/self/cgroup": "0::/"} | group(".", 8 * GIB, 5 * GIB, 2 * GIB)) == 4 * GIB + 512 * MIB


def test_the_tightest_group_above_decides(room):
    groups = group("pod", 32 * GIB, 30 * GIB) | group("pod/job", 64 * GIB, GIB)
    assert room(MACHINE | {"proc/self/cgroup": "0::/pod/job"} | groups) == GIB


def test_a_group_beyond_its_limit_has_no_room(room):
    assert room(MACHINE | {"proc/self/cgroup": "0::/job"} | group("job", GIB, 2 * GIB)) == 0


def test_version_1_in_a_container_that_sees_only_its_own_group(room):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/1f\n4:memory:/docker/1f",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 32 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 12 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}\ntotal_active_file {GIB}",
    }
    assert room(MACHINE | files) == 21 * GIB


def test_a_group_whose_name_is_longer_than_any_path_still_has_the_top_limit(room):
    assert room(MACHINE | {"proc/self/cgroup": "0::" + "/deep" * 2000} | group(".", 32 * GIB, GIB)) == 30 * GIB


def test_without_the_files_the_driver_decides(room):
    assert room({}) == 2**64 - 1


def test_this_machine_has_some():
    assert 0 < pinnable_under(b"") < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")

import pytest

import neuronpar as npar
from neuronpar import _core, cgroups

V1 = "4:memory:/pod/box\n2:cpu,cpuacct:/pod/box\n0::/"
MIB = 1 << 20


@pytest.mark.parametrize(
    ("groups", "top", "files", "cpus", "memory"),
    [
        ("0::/", "/", {"2/cpu.max": "150000 100000", "2/memory.max": MIB, "2/memory.high": "max"}, 2, MIB),
        ("0::/pod/box", "/", {"2/pod/box/cpu.max": "max 100000", "2/pod/cpu.max": "300 100"}, 3, None),
        ("0::/", "/", {"2/cpu.max": "max 100000", "2/memory.max": "max"}, None, None),
        (V1, "/pod/box", {"cpu/cpu.cfs_quota_us": 50, "cpu/cpu.cfs_period_us": 100}, 1, None),
        (
            V1,
            "/",
            {"memory/pod/box/memory.limit_in_bytes": 2**63, "memory/pod/memory.limit_in_bytes": MIB},
            None,
            MIB,
        ),
        (V1, "/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, None, None),
    ],
)
def test_the_tightest_limit_of_a_group_and_those_above_it(tmp_path, groups, top, files, cpus, memory):
    kinds = {
        "2": "cgroup2 cgroup2 rw",
        "cpu": "cgroup cgroup rw,cpu,cpuacct",
        "memory": "cgroup cgroup rw,memory",
    }
    mounts = [
        f"35 24 0:30 {top} {tmp_path}/{name} rw,nosuid shared:9 - {kind}" for name, kind in kinds.items()
    ]
    for name, value in {**files, "cgroup": groups, "mountinfo": "\n".join(mounts)}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    assert cgroups.cpus(str(tmp_path)) == cpus
    assert cgroups.memory(str(tmp_path)) == (memory or cgroups.memory(str(tmp_path / "none")))


def test_the_quota_bounds_only_the_default_thread_count():
    npar.set_num_threads(None)
    _core.set_cpu_quota(1)
    try:
        assert npar.get_num_threads() == 1
        npar.set_num_threads(3)
        assert npar.get_num_threads() == 3
    finally:
        npar.set_num_threads(None)
        _core.set_cpu_quota(cgroups.cpus() or 0)

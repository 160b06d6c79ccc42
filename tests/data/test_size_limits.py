"""The memory limits of the container and the process bound the size of a table."""

import subprocess
import sys
from pathlib import Path

import pytest
from tables import make_dataset, make_frame

from autonode.errors import InputError
from autonode.support import system


@pytest.mark.parametrize(
    ("process_cgroups", "files"),
    [
        ("0::/pod/job", {"pod/memory.max": "1000", "pod/job/memory.max": "max", "pod/job/cpu.max": "150000 100000"}),
        (
            "2:memory:/job\n1:cpu,cpuacct:/job",
            {
                "memory/memory.limit_in_bytes": "1000",
                "cpu,cpuacct/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
)
def test_cgroup_limits_are_applied(process_cgroups, files, monkeypatch):
    for name, content in (files | {"own": process_cgroups}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    monkeypatch.setattr(system, "_CGROUPS", Path())
    monkeypatch.setattr(system, "_OWN_CGROUPS", Path("own"))
    assert (system.get_memory_limit(), system.get_core_quota.__wrapped__()) == (1000, 2)
    with pytest.raises(InputError, match="this process may use"):
        make_dataset(make_frame(rows=200))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_address_space_limit_is_applied():
    script = (
        "import resource; from autonode.support import system;"
        "resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32)); print(system.get_memory_limit())"
    )
    assert 0 < float(subprocess.check_output([sys.executable, "-c", script])) < 2**32

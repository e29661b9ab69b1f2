import pytest
import torch

from ferrule.runtime.threads import follow_cpu_quota

V1 = {"proc/self/cgroup": "5:cpuset:/x\n4:cpu,cpuacct:/docker/a\n", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "variable", "threads"),
    [
        ({}, None, 8),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "max 100000\n"}, None, 8),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "250000 100000\n"}, None, 2),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "250000 100000\n"}, "OMP_NUM_THREADS", 8),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "5000 100000\n"}, None, 1),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "6400000 100000\n"}, None, 8),
        (
            {
                "proc/self/cgroup": "0::/pods/one:a/app\n",
                "sys/fs/cgroup/pods/cpu.max": "300000 100000\n",
                "sys/fs/cgroup/pods/one:a/app/cpu.max": "500000 100000\n",
            },
            None,
            3,
        ),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "400000\n"}, None, 4),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, None, 8),
    ],
)
def test_the_default_number_of_threads_follows_the_quota(tmp_path, monkeypatch, files, variable, threads):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, "8" if name == variable else "")
    counts = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    follow_cpu_quota(str(tmp_path))
    assert counts[-1] == threads

import pytest

from rollyard.core.libraries import usable_memory

JOB = "slurm/uid_7/job_42"


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": 4096}),
        (f"0::/{JOB}/task_0", {f"{JOB}/task_0/memory.max": "max", f"{JOB}/memory.max": 4096}),
        (
            f"5:cpu,cpuacct:/other\n4:memory:/{JOB}/step_0\n0::/",
            {
                f"memory/{JOB}/step_0/memory.limit_in_bytes": 8192,
                f"memory/{JOB}/memory.limit_in_bytes": 4096,
                "memory/other/memory.limit_in_bytes": 1024,
            },
        ),
        ("4:memory:/docker/1f3a", {"memory/memory.limit_in_bytes": 4096}),
    ],
    ids=["container", "slurm", "slurm under v1", "container under v1"],
)
def test_the_lowest_limit_of_this_cgroup_and_those_above_it_counts(tmp_path, own, limits):
    assert usable_memory(tmp_path) > 2**28
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory(tmp_path) == 4096

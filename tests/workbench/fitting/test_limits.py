import pytest

from sharedparts.fitting.limits import memory_limit


@pytest.mark.parametrize(
    "priors",
    [
        {"part_cov_scale": 1e30},
        {"reference_cov_scale": [[1, 0], [0, 1e-30]]},
        {"alpha": 1e-40},
        {"part_mean_strength": 1e40},
        {"origin": [1e20, 0]},
    ],
    ids=lambda priors: next(iter(priors)),
)
def test_a_prior_beyond_the_range_of_numbers_is_named(quick, planted, priors):
    with pytest.raises(ValueError, match=f"prior's {next(iter(priors))}"):
        quick(priors=priors).fit(planted[0])


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000"},
        {"a/memory.max": "5000", "a/b/memory.max": "max"},
        {"memory/a/b/memory.limit_in_bytes": "5000"},
    ],
)
def test_a_containers_limit_is_seen(tmp_path, files):
    assert memory_limit(tmp_path) > 2**28
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": "0::/a/b\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limit(tmp_path) == 5000

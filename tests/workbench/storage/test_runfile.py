import errno
import json
from pathlib import Path

import h5py
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr

from sharedparts import load, load_corpus, save_corpus, write_report
from sharedparts.model import Corpus, Priors, log_likelihood, shared_parts
from sharedparts.runs.settings import priors_as_data, priors_from_data


@pytest.fixture
def saved(fitted, tmp_path):
    fitted.save(tmp_path / "run.nc")
    return tmp_path / "run.nc"


def assert_same_corpus(first, second):
    for name, value in vars(first).items():
        np.testing.assert_equal(getattr(second, name), value, err_msg=name)


def test_saving_and_loading_changes_nothing(toy_run, toys, tmp_path):
    toy_run.save(tmp_path / "run.nc")
    run = load(tmp_path / "run.nc")
    assert run.posterior_.identical(toy_run.posterior_)
    assert_same_corpus(run.corpus_, toy_run.corpus_)
    assert_same_corpus(run.background_.corpus, toy_run.background_.corpus)
    for name in ("estimates_", "assignments_", "classes_"):
        np.testing.assert_equal(getattr(run, name), getattr(toy_run, name))
    np.testing.assert_equal(run.background_.estimates, toy_run.background_.estimates)
    np.testing.assert_equal(vars(run.priors_), vars(toy_run.priors_))
    test = toys / "test"
    np.testing.assert_array_equal(run.predict_proba(test), toy_run.predict_proba(test))


@pytest.mark.slow
@pytest.mark.parametrize(("first", "bound"), [(200, 256), (200, 0.1), (128, 0.1)])
def test_a_saved_run_extends_to_an_unbroken_one(quick, planted, tmp_path, first, bound):
    train, test = planted
    quick(num_samples=first, max_draws_mb=bound).fit(train).save(tmp_path / "run.nc")
    extended = load(tmp_path / "run.nc").extend(num_samples=first)
    whole = quick(num_samples=2 * first, max_draws_mb=bound).fit(train)
    assert extended.posterior_.identical(whole.posterior_)
    np.testing.assert_array_equal(extended.assignments_, whole.assignments_)
    np.testing.assert_array_equal(extended.predict_proba(test), whole.predict_proba(test))


@pytest.mark.slow
def test_averaged_estimates_are_the_mean_of_each_draws_and_survive_saving(quick, planted, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.6, planted[0].positions.shape)
    blurred = planted[0].with_observations(planted[0].words, planted[0].positions + noise)
    run, each = quick(num_samples=1).fit(blurred), []
    for _ in range(4):
        each.append(run.estimates_["word_probs"][:2].max(axis=-1).sum(axis=-1))
        run.extend(1)
    quick(num_samples=2, average_estimates=True).fit(blurred).save(tmp_path / "run.nc")
    averaged = load(tmp_path / "run.nc").extend(2).estimates_["word_probs"]
    assert np.ptp(each, axis=0).max() > 1e-3
    np.testing.assert_allclose(averaged.max(axis=-1).sum(axis=-1), np.mean(each, axis=0), atol=1e-4)


def test_arviz_opens_a_run_directly(saved):
    import arviz_stats

    with xr.open_datatree(saved, engine="h5netcdf") as tree:
        assert len(arviz_stats.summary(tree, var_names=["part_mean"])) == 8
        assert tree["posterior"]["category"].values.tolist()[0] == "category 0"


def test_arviz_summarises_a_whole_run_under_the_right_labels(toy_run, tmp_path):
    import arviz_stats

    toy_run.save(tmp_path / "run.nc")
    with xr.open_datatree(tmp_path / "run.nc", engine="h5netcdf") as opened:
        for tree in (toy_run.posterior_, opened, load(tmp_path / "run.nc").posterior_):
            few = dict.fromkeys(["category", "part", "image", "word"], slice(3))
            posterior = tree["posterior"].to_dataset().isel(few)
            table = arviz_stats.summary(posterior, kind="stats", round_to="none")
            for name, means in posterior.mean(["chain", "draw"]).items():
                for index, mean in means.to_series().items():
                    label = f"{name}[{', '.join(map(str, index))}]"
                    assert table.loc[label, "mean"] == pytest.approx(mean, abs=1e-5), label


@pytest.mark.parametrize("labels", [["007", "NA", "<b>猫"], [7, 1, 3], [0.5, 2.0, 0.5], None])
def test_a_corpus_file_keeps_labels_and_names_as_they_are(labels, tmp_path):
    rng = np.random.default_rng(0)
    words = [rng.integers(9, size=n) for n in (3, 0, 5)]
    positions = [rng.normal(5e6, size=(len(each), 2)) for each in words]
    corpus = Corpus.from_arrays(words, positions, labels, 12, names=["é.png", "", "\udcff.png"])
    save_corpus(corpus, tmp_path / "corpus.nc")
    assert_same_corpus(corpus, load_corpus(tmp_path / "corpus.nc"))


def test_learned_priors_are_plain_data():
    priors = Priors(alpha=dist.Gamma(2.0, 3.0), beta=[0.1, 0.2])
    restored = priors_from_data(json.loads(json.dumps(priors_as_data(priors))))
    assert restored.alpha.log_prob(0.7) == priors.alpha.log_prob(0.7)
    assert restored.beta.tolist() == [0.1, 0.2]


@pytest.mark.slow
def test_a_users_model_is_given_again(quick, planted, tmp_path):
    def mine(corpus, num_parts, priors, reference):
        shared_parts(corpus, num_parts, priors, reference)

    run = quick(model=mine).fit(planted[0])
    run.save(tmp_path / "run.nc")
    bare = load(tmp_path / "run.nc")
    np.testing.assert_array_equal(bare.predict_proba(planted[1]), run.predict_proba(planted[1]))
    with pytest.raises(ValueError, match=r"load\(path, model=...\)"):
        bare.extend(5)
    assert load(tmp_path / "run.nc", model=mine).extend(5).num_samples == 45


@pytest.mark.parametrize("kept", [0, 0.001, 0.5, 0.99])
def test_a_truncated_file_is_called_damaged(saved, kept):
    saved.write_bytes(saved.read_bytes()[: int(kept * saved.stat().st_size)])
    with pytest.raises(ValueError, match="damaged"):
        load(saved)


def test_a_flipped_bit_in_the_draws_is_noticed(saved):
    with h5py.File(saved) as file:
        place = file["posterior/word_probs"].id.get_chunk_info(0).byte_offset + 9
    content = bytearray(saved.read_bytes())
    content[place] ^= 1
    saved.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        load(saved)


def test_foreign_and_newer_files_are_named_as_such(saved, planted, tmp_path):
    xr.Dataset({"rain": ("day", [1.0])}).to_netcdf(tmp_path / "weather.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="sharedparts did not write it"):
        load(tmp_path / "weather.nc")
    save_corpus(planted[0], tmp_path / "corpus.nc")
    with pytest.raises(ValueError, match="is a corpus file, not a run"):
        load(tmp_path / "corpus.nc")
    with h5py.File(saved, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(ValueError, match="format version 99, from a newer"):
        load(saved)


def test_a_full_disk_leaves_the_earlier_file_whole(fitted, saved, monkeypatch):
    def fill_up(path, content):
        with path.open("wb") as file:
            file.write(content[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match=r"No space left on device\. Any earlier file is unchanged"):
        fitted.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize(
    "text", [b'"temperature": ', b'"num_warmup": ', b'"iteration": ', b'["category ']
)
def test_changed_metadata_is_damage(saved, text):
    content = bytearray(saved.read_bytes())
    content[content.index(text) + len(text)] ^= 1
    saved.write_bytes(content)
    with pytest.raises(ValueError, match="damaged"):
        load(saved)


def test_a_copy_by_another_library_loads(saved, fitted, tmp_path):
    """The netCDF C library stores text as bytes, and numbers as arrays of one."""
    with xr.open_datatree(saved, engine="h5netcdf") as tree:
        tree.load().to_netcdf(tmp_path / "copy.nc", engine="h5netcdf")
    with h5py.File(tmp_path / "copy.nc", "r+") as file:
        for name in ("sharedparts_file", "run", "checksums"):
            file.attrs[name] = np.bytes_(file.attrs[name])
        file.attrs["format_version"] = np.atleast_1d(file.attrs["format_version"])
    assert load(tmp_path / "copy.nc").posterior_.identical(fitted.posterior_)


def test_only_a_run_replaces_a_run_and_it_keeps_its_mode(saved, fitted):
    saved.chmod(0o600)
    for write in (lambda: save_corpus(fitted.corpus_, saved), lambda: write_report(fitted, saved)):
        with pytest.raises(FileExistsError, match="would be overwritten"):
            write()
    fitted.save(saved)
    assert saved.stat().st_mode & 0o777 == 0o600


def test_the_draws_are_saved_even_if_calibration_fails(quick, planted, tmp_path, monkeypatch):
    run = quick().fit(planted[0])
    monkeypatch.setattr("sharedparts.estimator.temperature_of", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.save(tmp_path / "run.nc")
    assert load(tmp_path / "run.nc").posterior_.identical(run.posterior_)


@pytest.mark.slow
def test_scores_do_not_depend_on_the_precision_of_the_fit(fitted, planted):
    test, expected = planted[1], fitted.log_likelihood(planted[1])
    with jax.enable_x64():
        np.testing.assert_allclose(log_likelihood(test, fitted.estimates_), expected, atol=0.05)
    assert len(fitted.predict(test.with_observations(test.words, test.positions + 500))) == len(
        test
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_any_run_survives_saving(quick, planted, tmp_path, seed):
    rng = np.random.default_rng(seed)
    unit, offset = [(1, 0), (8000, 0), (1e-6, 0), (3, 5e6)][seed % 4]
    train, test = (x.with_observations(x.words, unit * x.positions + offset) for x in planted)
    settings = {
        "model": rng.choice(["shared_parts", "unshared_parts"], p=[0.8, 0.2]).item(),
        "inference": rng.choice(["gibbs-em", "blocked"]).item(),
        "num_chains": rng.integers(1, 4),
        "num_warmup": rng.integers(3),
        "num_samples": rng.integers(1, 30),
        "average_estimates": rng.random() < 0.5,
        "max_draws_mb": rng.choice([0.01, 256]),
        "priors": Priors(alpha=rng.lognormal(), beta=rng.lognormal(size=12)),
    }
    with jax.enable_x64(seed >= 6):
        run = quick(**settings).fit(train)
        run.save(tmp_path / "run.nc")
    loaded = load(tmp_path / "run.nc")
    assert loaded.posterior_.identical(run.posterior_)
    assert_same_corpus(loaded.corpus_, train)
    np.testing.assert_array_equal(loaded.predict_proba(test), run.predict_proba(test))
    assert np.isfinite(loaded.predict_proba(test)).all()

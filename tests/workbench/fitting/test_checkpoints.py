import re

import pytest

from sharedparts import load
from sharedparts.fitting import checkpoints, sampling
from sharedparts.model import Priors
from sharedparts.storage.files import reserved


class Killed(BaseException):
    """Stands for a kill: nothing is saved on the way out."""


def stop_after(monkeypatch, iteration, error):
    write_if_due = checkpoints.Checkpoint.write_if_due

    def then_stop(self, chains):
        if chains.history.iteration > iteration:
            raise error
        write_if_due(self, chains)

    monkeypatch.setattr(checkpoints.Checkpoint, "write_if_due", then_stop)


@pytest.fixture
def interrupted(quick, planted, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_after(patch, 10, KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            quick().fit(planted[0], checkpoint=tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


@pytest.mark.slow
@pytest.mark.parametrize(("iteration", "error"), [(10, KeyboardInterrupt), (75, Killed)])
def test_a_resumed_fit_equals_an_unbroken_one(
    fitted, quick, planted, tmp_path, monkeypatch, iteration, error
):
    path = tmp_path / "checkpoint"
    with monkeypatch.context() as patch:
        if error is Killed:
            patch.setattr(checkpoints, "_SHORTEST_INTERVAL", 0)
            patch.setattr(checkpoints, "_MOST_OVERHEAD", float("inf"))
        stop_after(patch, iteration, error)
        with pytest.raises(error):
            quick().fit(planted[0], checkpoint=path)

    reached = []
    monkeypatch.setattr(
        checkpoints.Checkpoint, "write_if_due", lambda _, c: reached.append(c.history.iteration)
    )
    resumed = quick().fit(planted[0], checkpoint=path, resume=True)
    assert reached[0] > 10
    assert resumed.posterior_.identical(fitted.posterior_)
    assert (resumed.log_likelihood(planted[1]) == fitted.log_likelihood(planted[1])).all()


@pytest.mark.parametrize(
    "settings", [{"random_state": 1}, {"priors": Priors(beta=3.0)}, {"num_warmup": 41}]
)
def test_other_settings_are_refused(interrupted, quick, planted, settings):
    with pytest.raises(ValueError, match=f"other settings: {next(iter(settings))}"):
        quick(**settings).fit(planted[0], checkpoint=interrupted, resume=True)


def test_other_data_is_refused(interrupted, quick, planted):
    with pytest.raises(ValueError, match="other data"):
        quick().fit(planted[1], checkpoint=interrupted, resume=True)


def test_a_checkpoint_is_not_a_run(interrupted):
    with pytest.raises(ValueError, match="fit --resume"):
        load(interrupted)


def test_resuming_nothing_starts_afresh(fitted, quick, planted, tmp_path):
    with pytest.warns(UserWarning, match="starts from the beginning"):
        run = quick().fit(planted[0], checkpoint=tmp_path / "none", resume=True)
    assert run.posterior_.identical(fitted.posterior_)


def test_a_fit_that_does_not_resume_keeps_the_earlier_checkpoint(interrupted, quick, planted):
    earlier = interrupted.read_bytes()
    with pytest.warns(UserWarning, match=r"kept as .*checkpoint\.1"):
        quick().fit(planted[0], checkpoint=interrupted)
    assert interrupted.with_suffix(".1").read_bytes() == earlier


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_the_draws_survive_whatever_follows_sampling(
    fitted, quick, planted, tmp_path, monkeypatch, error, named
):
    def fail(*_):
        raise error

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    path = tmp_path / "checkpoint" if named else None
    with monkeypatch.context() as patch:
        patch.setattr(sampling, "assemble", fail)
        with pytest.raises(error) as caught:
            quick().fit(planted[0], checkpoint=path)
    path = path or re.search("checkpoint='(.*)'", caught.value.__notes__[0])[1]
    monkeypatch.setattr(checkpoints.Checkpoint, "write_if_due", fail)  # No sweep may be repeated.
    assert (
        quick()
        .fit(planted[0], checkpoint=path, resume=True)
        .posterior_.identical(fitted.posterior_)
    )


def test_two_fits_cannot_share_a_file(quick, planted, tmp_path):
    with reserved(tmp_path / "checkpoint"), pytest.raises(FileExistsError, match="Another fit"):
        quick().fit(planted[0], checkpoint=tmp_path / "checkpoint")
    assert list(tmp_path.iterdir()) == []

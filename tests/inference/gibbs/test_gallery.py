"""The edits of `oracles/gallery.py` against their likelihoods in NumPy, which lack `observe`."""

import gallery
import jax
import literal
import numpy as np
import pytest
from numpyro.infer.util import log_density
from scipy import special

from sharedparts.inference.gibbs.moves import assign_in_parallel, shortlists
from sharedparts.model import log_likelihood


def cases(*edits):
    """One edit is tested at every turn, and the others rotate."""
    return [
        pytest.param(
            x, id=x.__name__, marks=() if x is gallery.image_weights else pytest.mark.rotating
        )
        for x in edits
    ]


@pytest.mark.parametrize("edit", cases(*gallery.EDITS, gallery.category_logits, gallery.marked))
@pytest.mark.slow
def test_the_sampler_keeps_the_joint_distribution_and_a_wrong_move_does_not(edit):
    right, wrong, acceptance = literal.geweke(edit, replicates=4000)
    # With at most 21 scores an edit, a false alarm has probability 0.001.
    assert np.abs(list(right.values())).max() < 4
    assert np.abs(list(wrong.values())).max() > 4
    # A sampler that never moved would keep the distribution too.
    assert min(acceptance.values()) > 0.2


@pytest.mark.slow
@pytest.mark.rotating
def test_so_it_does_with_shortlists_and_batches_of_features(monkeypatch):
    """A core of one part and two blocks, and enough features for batches to be filled."""
    for name, value in {"CORE": 1, "BLOCK": 1, "FEWEST_PARTS": 3, "FEWEST_CATEGORIES": 2}.items():
        monkeypatch.setattr(shortlists, name, value)
    used, from_lists = [], assign_in_parallel._from_shortlists
    monkeypatch.setattr(
        assign_in_parallel, "_from_shortlists", lambda *x: used.append(1) or from_lists(*x)
    )
    right, wrong, acceptance = literal.geweke(gallery.student_axes, 3, 2000, lengths=(20, 3, 9, 17))
    assert used
    assert np.abs(list(right.values())).max() < 4 < np.abs(list(wrong.values())).max()
    assert min(acceptance.values()) > 0.2


@pytest.mark.parametrize("edit", cases(*gallery.EDITS))
@pytest.mark.slow
def test_the_likelihood_and_the_score_of_a_new_image(edit):
    corpus, truth, _ = literal.planted(edit, literal.blank(edit, (3, 16), (0, 1), 6), 3)
    arguments = {"num_parts": 3, "priors": literal.PRIORS}

    sites = jax.jit(lambda truth, corpus: _observed(edit, corpus, arguments, truth))(truth, corpus)
    parts = literal.parts_of(edit, {name: x[None] for name, x in truth.items()}, corpus)
    joints = literal.log_joints(parts, corpus, corpus.words[None], corpus.positions[None])
    assert sites == pytest.approx(special.logsumexp(joints, axis=-1).sum(), abs=1e-2)

    scores = log_likelihood(corpus, truth, model=edit, **arguments)
    shared = {name: x for name, x in truth.items() if name not in literal.OF_AN_IMAGE}
    for image, category in enumerate(corpus.category_index):
        expected, effective = literal.long_importance_sample(
            edit, (3, literal.PRIORS), shared, corpus[image]
        )
        assert effective > 100
        assert scores[image, category] == pytest.approx(expected, abs=0.3)


def _observed(edit, corpus, arguments, truth):
    sites = log_density(edit, (corpus,), arguments, truth)[1]
    return sum(sites[n]["fn"].log_prob(sites[n]["value"]).sum() for n in ("word", "position"))

"""What the gallery's edits cost, and how well they mix. Name a study, and any edits.

cost: A sweep on 192,000 features with `--parts`, as a multiple of the plain blocked sweep, and
    whether that run recovers the edit's planted hyperparameter.
against_nuts: The smallest bulk ESS over all sites for each CPU second, on 9,600 features.
mixing: The ESS of the hyperparameter `spread` in 10,000 sweeps of a corpus that lacks the edit.
"""

import argparse
import dataclasses
import os
import time
from functools import partial

import gallery
import jax
import literal
import numpy as np
from arviz_stats.base import array_stats

from sharedparts.inference import BlockedGibbs, TunedNUTS
from sharedparts.inference.posterior.datatree import posterior_tree
from sharedparts.inference.reading import read_structure
from sharedparts.model import shared_parts, simulate
from sharedparts.model.call import ModelCall

CHUNK = 25
OWN_SITES = gallery.EDITS | gallery.BY_AXIS
PLANTED = {"log_size": -1.6, "dof": 5.0, "flip_share": 0.3, "clutter_share": 0.15}
PRIORS = dataclasses.replace(
    literal.PRIORS, beta=0.1, part_cov_scale=0.2, part_mean_strength=0.04, reference_cov_scale=0.2
)


class Chain:
    """One chain, whose CPU time is kept for each chunk of draws."""

    def __init__(self, kernel, args, num_warmup, given=None):
        self.call, self.seconds = ModelCall(kernel.model, args, {}), []
        self.state = kernel.init(jax.random.key(0), num_warmup, given, args, {})

        def chunk(state):
            def advance(state, _):
                state = kernel.sample(state, args, {})
                sites = getattr(state, kernel.sample_field)
                return state, kernel.postprocess_fn(args, {})(sites)

            return jax.lax.scan(advance, state, length=CHUNK)

        self.chunk = jax.jit(chunk).lower(self.state).compile()
        self.run(num_warmup)

    def run(self, count):
        self.seconds, kept = [], []
        for _ in range(count // CHUNK):
            begun = time.process_time()
            self.state, draws = jax.block_until_ready(self.chunk(self.state))
            self.seconds.append(time.process_time() - begun)
            kept.append(jax.device_get(draws))
        return jax.tree.map(lambda *chunks: np.concatenate(chunks), *kept)


def ess(draws):
    """The smallest over the entries of one chain's draws."""
    columns = np.reshape(draws, (1, len(draws), -1)).astype(float)
    columns = columns[..., np.ptp(columns, axis=(0, 1)) > 1e-9]
    return array_stats.ess(columns, chain_axis=0, draw_axis=1).min(initial=np.inf)


def large(edit, num_parts):
    blank = literal.blank(edit, [400] * 480, np.arange(480) % 16, 600)
    fixed = {name: x for name, x in PLANTED.items() if name == OWN_SITES.get(edit)}
    return literal.planted(edit, blank, num_parts, PRIORS, **fixed)


def cost(edits, num_parts):
    """Chains start from the planted assignments, since no search separates 32 parts for certain."""
    corpus, _, z = large(shared_parts, num_parts)
    plain = Chain(BlockedGibbs(shared_parts), (corpus, num_parts, PRIORS), 50, {"assignments": z})
    for edit in edits:
        (corpus, truth, z), name = large(edit, num_parts), OWN_SITES[edit]
        given = {"assignments": z} | ({"flip": truth["flip"]} if "flip" in truth else {})
        chain = Chain(BlockedGibbs(edit), (corpus, num_parts, PRIORS), 150, given)
        ratios, draws = [], []
        for _ in range(5):  # Turn by turn, so that a busy machine slows both alike.
            plain.run(CHUNK)
            draws.append(chain.run(100)[name])
            ratios.append(np.median(chain.seconds) / plain.seconds[0])
        draws, true = np.concatenate(draws).reshape(500, -1)[:, 0], truth[name].ravel()[0]
        print(
            f"{edit.__name__:16}{np.median(ratios):5.1f} × {plain.seconds[0] / CHUNK:.3f} s; "
            f"{name} {draws.mean():.3f} ± {draws.std():.3f}, planted {true:.3f}, "
            f"ESS {ess(draws):.0f} of 500; acceptance ≥ {min(chain.state.acceptance.values()):.2f}",
            flush=True,
        )


def against_nuts(edits):
    """Compiling and warm-up are left out, and NUTS runs in float32, which all favours it."""
    priors = dataclasses.replace(PRIORS, beta=1.0)  # Sparse words would slow NUTS far more.
    for edit in (edit for edit in edits if edit is not gallery.flip):
        blank = literal.blank(edit, [400] * 24, np.arange(24) % 4, 30)
        circle = np.exp(2j * np.pi * np.arange(6) / 6) * 1.5
        means = np.column_stack([circle.real, circle.imag, 0 * circle.real])[:, : blank.num_axes]
        fixed = {name: x for name, x in PLANTED.items() if name == gallery.EDITS[edit]}
        corpus, _, _ = literal.planted(edit, blank, 6, priors, part_mean=means, **fixed)
        rates, args = {}, (corpus, 6, priors)
        structure = read_structure(ModelCall(edit, args, {}))
        for kernel, count in [(BlockedGibbs(edit), 2000), (TunedNUTS(edit), 300)]:
            chain = Chain(kernel, args, 200)
            draws = jax.tree.map(lambda x: x[None], chain.run(count))
            posterior = posterior_tree(chain.call, structure, draws, {})["posterior"]
            each = {name: ess(posterior[name].values[0]) for name in structure.latent}
            worst, seconds = min(each, key=each.get), sum(chain.seconds)
            rates[type(kernel).__name__] = each[worst] / seconds
            print(f"  {type(kernel).__name__:13}ESS {each[worst]:.0f} ({worst}) in {seconds:.1f} s")
        print(
            f"{edit.__name__:16}{rates['BlockedGibbs'] / rates['TunedNUTS']:.0f} × NUTS", flush=True
        )


def mixing(edits):
    """A spread whose true value is zero is the hard case: it and its sites form a funnel."""
    for edit in edits:
        chain = Chain(BlockedGibbs(edit), (simulate()[0], 4, None), 500)
        draws, worst = chain.run(10_000)["spread"], min(chain.state.acceptance.values())
        print(f"{edit.__name__:18}ESS {ess(draws):.0f}; acceptance ≥ {worst:.2f}", flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (cost, against_nuts, mixing)}
    edits = {edit.__name__: edit for edit in (*OWN_SITES, *gallery.OTHERS)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("edits", nargs="*", help=f"of {', '.join(edits)}")
    parser.add_argument("--parts", type=int, default=32, help="for the study of cost")
    options = parser.parse_args()
    studies["cost"] = partial(cost, num_parts=options.parts)
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # JAX's threads inherit this.
    usual = gallery.OTHERS if options.study == "mixing" else gallery.EDITS
    studies[options.study]([edits[name] for name in options.edits] or list(usual))

"""Held-out log likelihood against CPU time at the default size. It runs in any release's checkout.

SHAREDPARTS_DATA=FOLDER python benchmarks/progress.py
"""

import time

import caltech
import numpy as np

from sharedparts import SharedParts
from sharedparts.features import Vocabulary

if __name__ == "__main__":
    vocabulary = Vocabulary(progress=False)
    train = vocabulary.fit_transform(caltech.folder() / "train")
    test = vocabulary.transform(caltech.folder() / "test")[::3]
    options = {"num_chains": 1, "max_draws_mb": 0, "progress": False}
    SharedParts(num_warmup=1, num_samples=1, **options).fit(train)  # Compiles.
    for sweeps in (10, 20, 30, 50, 100, 200):
        began, warmup = time.process_time(), min(sweeps - 1, SharedParts().num_warmup)
        run = SharedParts(num_warmup=warmup, num_samples=sweeps - warmup, **options).fit(train)
        seconds = time.process_time() - began
        own = run.log_likelihood(test)[np.arange(len(test)), test.category_index]
        joint = float(run.posterior_["sample_stats"]["log_joint"][0, -1]) / train.num_features
        held_out = own.sum() / test.num_features
        print(f"{sweeps} sweeps, {seconds:.1f} s: held out {held_out:.3f}, log joint {joint:.3f}")

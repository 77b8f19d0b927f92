"""Refusing a fit that would not fit in memory, before it starts."""

import psutil

from sharedparts.model import unshared_parts
from sharedparts.settings import Settings, model_of, parts_for


def check_memory(
    settings: Settings, num_images: int, num_features: int, num_categories: int, num_words: int
) -> None:
    num_parts = parts_for(settings, num_features, num_categories)
    banks = num_categories if model_of(settings) is unshared_parts else 1
    table = banks * num_parts * num_words
    # Bytes an entry, rounded up from the peaks of real fits.
    per_chain = 80 * num_features + 200 * num_images * num_parts + 150 * table
    per_chain += 100 * (settings.num_warmup + settings.num_samples)
    advice = "Use fewer parts, words, chains or photos."
    if settings.inference in ("nuts", "svi"):
        per_chain += 80 * num_features * num_parts
        advice += " The Gibbs samplers need far less."
    draws = min(
        settings.max_draws_mb * 2**20, 8 * table * settings.num_chains * settings.num_samples
    )
    needed = settings.num_chains * per_chain + 4 * draws + 40 * num_parts**2 + 60 * num_features
    if needed > (available := psutil.virtual_memory().total):
        raise ValueError(
            f"This fit would need about {needed / 2**30:,.0f} GB of memory, and the limit is this "
            f"machine's {available / 2**30:.0f} GB. {advice}"
        )

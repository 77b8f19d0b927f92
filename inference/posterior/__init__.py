"""Working with posterior draws: relabelling, ArviZ output, diagnostics and prediction."""

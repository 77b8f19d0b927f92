"""The three Gibbs samplers. Each is a `GibbsKernel` that lists the moves of its sweep."""

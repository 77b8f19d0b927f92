"""The three Gibbs samplers. Each is a choice of moves."""

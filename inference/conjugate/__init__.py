"""The closed forms of the paper's priors, which the start and the samplers share."""

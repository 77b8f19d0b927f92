"""NUTS and SVI, which work on the likelihood with the assignments of features summed out."""

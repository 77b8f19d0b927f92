"""NUTS and SVI, with z summed out."""

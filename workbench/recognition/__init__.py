"""Scores and probabilities of whole images."""

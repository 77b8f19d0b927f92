"""A Bayesian constellation model, the paper's point of comparison in sec. 2.3.

After Fergus, Perona and Zisserman (2003) and Fei-Fei, Fergus and Perona (2003), over visual words.
Each category has parts of its own, and a hypothesis gives each part one feature or none. The
present parts' positions are jointly Gaussian. Every other feature is clutter, with the background's
words and a uniform place.
"""

from constellation.learning import fit
from constellation.scoring import log_ratios

__all__ = ["fit", "log_ratios"]

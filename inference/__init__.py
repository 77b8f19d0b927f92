from sharedparts.inference.blocked import BlockedGibbs
from sharedparts.inference.collapsed import CollapsedGibbs
from sharedparts.inference.gibbs_em import CollapsedGibbsEM

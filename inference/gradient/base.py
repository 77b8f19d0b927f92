"""What NUTS and SVI have in common."""

from collections.abc import Callable
from typing import Any

from numpyro.infer.mcmc import MCMCKernel

from sharedparts.inference.gradient import coordinates
from sharedparts.inference.gradient.preliminary_run import read_for_gradients
from sharedparts.model.call import Draw, Model, ModelCall
from sharedparts.model.structure import Structure


class GradientKernel(MCMCKernel):
    """Its state holds `coordinates`, whose meaning depends on the model's structure."""

    sample_field = "z"
    needs_float64 = True
    structure: Structure  # Of the last run to have been started.

    def __init__(self, model: Model) -> None:
        self.model = model

    def call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], *, starting: bool = False
    ) -> ModelCall:
        call = ModelCall(self.model, args, kwargs).pinned()
        if starting:
            self.structure = read_for_gradients(call)
        return call

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> Callable[[Draw], Draw]:
        return lambda z: coordinates.sites_at(
            self.call(model_args, model_kwargs), self.structure, z
        )

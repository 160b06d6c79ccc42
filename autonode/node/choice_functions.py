"""The choice functions of the paper's ablation. Only 1.5-entmax has fused kernels; the others run in plain torch."""

from functools import partial

import torch
from entmax import entmax_bisect, sparsemax

from autonode.node.kernels.reference import ChoiceFunction, compute_selectors


def get_choice_function(name: str, alpha: float, training: bool) -> ChoiceFunction:
    """Return the function that maps a selector's logits to weights.

    `alpha` applies to entmax only: 1 is softmax and 2 is sparsemax. Gumbel noise is added only if `training`.
    """
    if name == "gumbel_softmax" and training:
        return torch.nn.functional.gumbel_softmax
    if name in ("softmax", "gumbel_softmax") or (name, alpha) == ("entmax", 1):
        return partial(torch.softmax, dim=-1)
    if name == "sparsemax":
        return sparsemax
    if name != "entmax" or alpha < 1:
        raise ValueError(
            "choice must be softmax, gumbel_softmax, sparsemax, or entmax with an alpha of 1 or more; "
            f"got choice={name!r}, alpha={alpha}."
        )
    return compute_selectors if alpha == 1.5 else partial(entmax_bisect, alpha=alpha)

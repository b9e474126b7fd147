"""Experts that are saved in one tensor, as transformers 5 holds them and Granite publishes them."""

import re
from functools import partial
from itertools import product

from treadle.checkpoint.stored import Stored
from treadle.errors import CheckpointError

MOST_EXPERTS = 1024
# What follows the module's name, with the projections that each expert has in it, one after another.
STACKS = {
    r"experts\.gate_up_proj|input_linear\.weight": ("gate_proj", "up_proj"),
    r"experts\.down_proj|output_linear\.weight": ("down_proj",),
}


def unstack_experts(model: str, tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Gives each projection of each expert a tensor of its own."""
    for pattern, projections in STACKS.items():
        for match in filter(None, map(re.compile(rf"(.+)\.(?:{pattern})").fullmatch, list(tensors))):
            stack = tensors.pop(match[0])
            experts, outputs, inputs = stack.shape if len(stack.shape) == 3 else (0, 0, 0)
            rows, left_over = divmod(outputs, len(projections))
            if left_over or not (rows and 0 < experts <= MOST_EXPERTS and stack.read_part):
                raise CheckpointError(
                    f"{model}: tensor {match[0]} is {list(stack.shape)}, "
                    f"which is no stack of up to {MOST_EXPERTS:,} experts"
                )
            nbytes = stack.nbytes // (experts * len(projections))
            for expert, (place, projection) in product(range(experts), enumerate(projections)):
                if (name := f"{match[1]}.experts.{expert}.{projection}.weight") in tensors:
                    raise CheckpointError(f"{model}: tensor {name} is also part of {match[0]}")
                read = partial(stack.read_part, (expert, slice(place * rows, (place + 1) * rows)))
                tensors[name] = Stored((rows, inputs), stack.dtype, nbytes, read)
    return tensors

"""Experts that are saved in one tensor, as transformers 5 holds them and Granite publishes them."""

import re
from functools import partial

from treadle.checkpoint.stored import Stored

# What follows the module's name, with the projections that each expert has in it, one after another.
STACKS = {
    r"experts\.gate_up_proj|input_linear\.weight": ("gate_proj", "up_proj"),
    r"experts\.down_proj|output_linear\.weight": ("down_proj",),
}


def unstack_experts(tensors: dict[str, Stored]) -> dict[str, Stored]:
    """Gives each projection of each expert a tensor of its own. A misshapen stack is left to be refused."""
    for pattern, projections in STACKS.items():
        for match in filter(None, map(re.compile(rf"(.+)\.(?:{pattern})").fullmatch, list(tensors))):
            stack = tensors[match[0]]
            if not (stack.read_part and stack.nbytes and len(stack.shape) == 3):
                continue
            experts, outputs, inputs = stack.shape
            rows, left_over = divmod(outputs, len(projections))
            parts = {
                f"{match[1]}.experts.{expert}.{projection}.weight": (expert, slice(first, first + rows))
                for expert in range(experts)
                for first, projection in zip(range(0, outputs, rows or 1), projections, strict=False)
            }
            if not left_over and tensors.keys().isdisjoint(parts):
                del tensors[match[0]]
                for name, index in parts.items():
                    read = partial(stack.read_part, index)
                    tensors[name] = Stored((rows, inputs), stack.dtype, stack.nbytes // len(parts), read)
    return tensors

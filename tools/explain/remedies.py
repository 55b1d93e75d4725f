"""What a user can do about a refusal."""

import re

_OTHERWISE = "Write this line with other operators, or add a lowering with register_lowering."

# The first pattern that is found in the reason decides.
_REMEDIES = (
    ("excluded", "Take it out of exclude to delegate it."),
    ("do_not_delegate", "Remove the tag to delegate it."),
    ("float64", "Compute this in float32, if that is exact enough."),
    ("int64", "Cast the values to int32 if they fit, or clamp them so that they provably do, or use MLX."),
    ("complex", "Keep the real and the imaginary part in two real tensors."),
    ("bfloat16", "Export in float16 or float32."),
    ("random|dropout", "Call eval() before export, or pass the random numbers in as an input."),
    ("depends on the data|with a mask", "Keep the shape fixed: use torch.where in place of selecting elements."),
    ("empty", "Leave the empty tensor out, or give its dimension a minimum of 1."),
    ("symbolic|dynamic|static", "Export with this size static, or take it from a tensor that the operator reads."),
    ("partitioner did not claim", "Write this line with other operators, or use Core AI or MLX."),
    (r"has no u?(int|float)\d+", "Cast the values to a type that the backend has, such as int32 or float32."),
)


def remedy(reason: str) -> str:
    return next((advice for pattern, advice in _REMEDIES if re.search(pattern, reason)), _OTHERWISE)

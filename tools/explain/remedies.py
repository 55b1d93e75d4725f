"""What a user can do about a refusal."""

from pomona.backends.reasons import Kind

_REMEDIES = {
    Kind.EXCLUDED: "Take it out of exclude to delegate it.",
    Kind.TAGGED: "Remove the tag to delegate it.",
    Kind.UNCLAIMED: "Write this line with other operators, or use Core AI or MLX.",
    Kind.FLOAT64: "Compute this in float32, if that is exact enough.",
    Kind.INT64: "Cast the values to int32 if they fit, or clamp them so that they provably do, or use MLX.",
    Kind.COMPLEX: "Keep the real and the imaginary part in two real tensors.",
    Kind.DTYPE: "Cast the values to a type that the backend has, such as int32 or float32.",
    Kind.RANDOM: "Nothing, if the draws are meant. Else call eval() before export.",
    Kind.DATA_DEPENDENT: "Keep the shape fixed: use torch.where in place of selecting elements.",
    Kind.EMPTY: "Leave the empty tensor out, or give its dimension a minimum of 1.",
    Kind.DYNAMIC: "Export with this size static, or take it from a tensor that the operator reads.",
    Kind.COLLECTIVE: "Use MLX, with all-reduce, all-gather or reduce-scatter over all ranks.",
    Kind.OTHER: "Write this line with other operators, or add a lowering with register_lowering.",
    Kind.NOT_STATIC: "List the sizes in input_enumerations, as `pomona export` does by itself.",
    Kind.NOT_HALF: "Export the model in float16 (--dtype float16), and drop its casts to a wider type.",
    Kind.NOT_PALETTE: "Compress with palettize (--palettize) instead.",
    Kind.NOT_NEURAL: "Write this line with other operators, or move it to the start or the end of the model.",
}


def remedy(kind: Kind) -> str:
    return _REMEDIES[kind]

"""Which of MLX's primitives have a Metal kernel for which dtypes, read from the library in the `mlx-metal` wheel.

`python metal_kernels.py WHEELS` fails unless metal_kernels.json agrees with the wheel unpacked in that folder.
With --write it writes that file.
"""

import argparse
import json
import re
import struct
import sys
from pathlib import Path

from pomona.backends.mlx.ops.delta_rule import KERNEL_SIZES

STORED = Path(__file__).with_suffix(".json")

_DTYPE = r"(?P<dtype>bool|u?int(?:8|16|32|64)|b?float16|float32|complex64|float(?=_))"
_SPELLINGS = {"float": "float32", "float2": "complex64", "rbits": "uint32"}
_NAME = r"(?P<name>[A-Z]\w*?)"
# A primitive, and what the names of its kernels start with. Those of elementwise kernels have the primitive in them.
_KERNELS = [
    (None, f"v_{_NAME}{_DTYPE}"),
    (None, f"ss_{_NAME}{_DTYPE}"),
    *((name, f"all_reduce_{name.lower()}{_DTYPE}") for name in ("Sum", "Prod", "Max", "Min", "And", "Or")),
    *((name, f"all_reduce_{logic}(?P<dtype>bool)") for name, logic in (("Max", "or"), ("Min", "and"))),
    *(
        (f"Cum{name}", f"contig_scan_inclusive_{name.lower()}_{_DTYPE}")
        for name in ("Sum", "Prod", "Max", "Min", "LogAddExp")
    ),
    *((name, f"v_copy{_DTYPE}") for name in ("AsType", "Concatenate", "Contiguous", "Full", "Pad", "SliceUpdate")),
    *((name, f"gemv_{_DTYPE}") for name in ("Matmul", "AddMM")),
    *((name, f"c_block_sort_{_DTYPE}") for name in ("Sort", "Partition")),
    ("Arange", f"arange{_DTYPE}"),
    ("ArgReduce", f"argmax_{_DTYPE}"),
    ("ArgSort", f"carg_block_sort_{_DTYPE}"),
    ("Convolution", f"implicit_gemm_conv_2d_{_DTYPE}"),
    ("FFT", r"fft_mem_\d+_(?P<dtype>float2)_float2"),
    ("GatedDeltaUpdate", f"seq_gated_delta_{_DTYPE}"),
    ("GatherMM", f"gemv_gather_{_DTYPE}"),
    ("GatherQMM", f"affine_gather_qmv_{_DTYPE}"),
    ("LayerNorm", f"layer_norm{_DTYPE}"),
    ("LogSumExp", f"block_logsumexp_{_DTYPE}"),
    ("Quantize", f"affine_dequantize_{_DTYPE}"),
    ("QuantizedMatmul", f"affine_qmv_{_DTYPE}"),
    ("RandomBits", "(?P<dtype>rbits)c"),
    ("RMSNorm", f"rms{_DTYPE}"),
    ("RoPE", f"rope_freqs_{_DTYPE}"),
    ("ScaledDotProductAttention", f"sdpa_vector_{_DTYPE}"),
    ("Softmax", f"block_softmax_{_DTYPE}"),
]


def kernel_names(library):
    """A .metallib's header gives the place of its list of functions, in which each has a NAME tag."""
    start, size = struct.unpack_from("<2Q", library, 24)
    return [name.decode() for name in re.findall(rb"NAME..([^\0]+)\0", library[start : start + size + 4], re.DOTALL)]


def delta_rule_sizes(names):
    matches = filter(None, map(re.compile(r"seq_gated_delta_float_(\d+)_(\d+)_(\d+)_(\d+)").match, names))
    return {tuple(map(int, match.groups())) for match in matches}


def read(names):
    found = {}
    for primitive, pattern in _KERNELS:
        matches = list(filter(None, map(re.compile(pattern).match, names)))
        assert matches, f"No kernel's name starts with {pattern}"
        for match in matches:
            dtype = _SPELLINGS.get(match["dtype"], match["dtype"])
            found.setdefault(primitive or match["name"], set()).add(dtype)
    return {primitive: " ".join(sorted(dtypes)) for primitive, dtypes in sorted(found.items())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    names = kernel_names((options.wheels / "mlx/lib/mlx.metallib").read_bytes())
    if (sizes := delta_rule_sizes(names)) != KERNEL_SIZES:
        sys.exit(f"This mlx-metal has the gated delta rule for {sorted(sizes)}. Make that KERNEL_SIZES.")
    kernels = read(names)
    if options.write:
        STORED.write_text(json.dumps(kernels, indent=0) + "\n")
    elif kernels != json.loads(STORED.read_text()):
        sys.exit(f"{STORED.name} does not list the kernels of this mlx-metal. Run this again with --write.")


if __name__ == "__main__":
    main()

"""What the docs say that the CuTe path lacks off Hopper. Any other refusal is a failure."""

import re

# Each is the ops, the GPUs, and the reason that those GPUs' kernel gives.
_KNOWN_LIMITS = [
    (r"grouped_gemm|quantized_weight_gradient", r"10\d", r"it takes no BlockFP8 operands .*"),
    (r"grouped_gemm|quantized_weight_gradient", r"10\d", r".* aren't swizzled; .*|b's stacked .*"),
    (
        r"(varlen_)?attention|.*gemm.*|.*_gradient",
        r"1[01]\d",
        r"it is for sm_100 and sm_103, .*|.* can't play",
    ),
    (r"moe", r"8\d|1[012]\d", r"(up|down) has rows of \d+ bytes.*"),
    (r"(varlen_)?attention", r"8\d|12\d", r"it takes no MXFP8"),
    (r"(varlen_)?attention", r"8\d|12\d", r"head size is (25[7-9]|2[6-9]\d|[345]\d\d)\b.*"),
    (r"(varlen_)?attention|grouped_gemm|quantized_weight_gradient", r"8[067]", r"FP8 needs .*"),
]


_REFUSAL = re.compile(r"(\w+) can't take the forced cute path on sm_(\d+):\n((?:  \w+: .*\n)+)")


def known_limit(error):
    """The documented limit that this error reports, or None."""
    if refusal := _REFUSAL.search(f"{error}\n"):
        op, gpu, reasons = refusal.groups()
        own = re.findall(r"_sm(?:80|100): (.*)", reasons)
        for ops, gpus, reason in _KNOWN_LIMITS:
            is_known = bool(own and re.fullmatch(reason, own[0]))
            if re.fullmatch(ops, op) and re.fullmatch(gpus, gpu) and is_known:
                return f"{op} on sm_{gpu}: {own[0]}"
    return None

"""The most arithmetic that a GPU can do in a second, by its maker's figures."""

import re

# TFLOP/s without sparsity: bfloat16 on tensor cores with float32 sums, and float32 without TF32, which the learner
# does not switch on. A pattern must match the whole name, so that a MIG slice or a laptop's chip stays unknown.
_TERAFLOPS = {
    r"GB200": (2500, 80),
    r"B200": (2250, 75),
    r"H[12]00 NVL": (835, 60),
    r"H[18]00 PCIe": (756, 51),
    r"H100 80GB HBM3|H100[ -]SXM\S*( 80GB)?|H800|H200|GH200 \d+GB?( HBM3e?)?": (989, 67),
    r"H20(-3e)?": (148, 44),
    r"A[18]00(-SXM4-\d0GB|-PCIE-\d0GB| 80GB PCIe)": (312, 19.5),
    r"L40S": (362, 91.6),
    r"L40": (181, 90.5),
    r"L20": (119.5, 59.8),
    r"L4": (121, 30.3),
    r"A40": (149.7, 37.4),
    r"A10": (125, 31.2),
    r"RTX A6000": (154.8, 38.7),
    r"GeForce RTX 5090": (209.5, 104.8),
    r"GeForce RTX 4090": (165.2, 82.6),
    r"GeForce RTX 3090": (71, 35.6),
}


def peak_rate(card: str, dtype: str) -> float | None:
    """FLOP/s, for a name as CUDA reports it. None for a card that is not in the table."""
    for pattern, (bfloat16, float32) in _TERAFLOPS.items():
        if re.fullmatch(pattern, card.removeprefix("NVIDIA ")):
            return 1e12 * (bfloat16 if dtype == "bfloat16" else float32)
    return None

"""Maps torch's dtypes to the DSL's element types."""

from typing import Any

import cutlass
import torch

_TYPES = {
    torch.float32: cutlass.Float32,
    torch.float16: cutlass.Float16,
    torch.bfloat16: cutlass.BFloat16,
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
}


def element_type(dtype: torch.dtype) -> Any:
    return _TYPES[dtype]

"""What an expert layer's kernels fix at compile time. Imports no DSL."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from dualpath.cute_kernels.grouped_gemm.common.config import Tiling

Gather = TypeVar("Gather", bound=Tiling)
Plain = TypeVar("Plain", bound=Tiling)

MOST_EXPERTS = 4096  # Routing keeps a counter for each in shared memory.
# Routing gives each of its blocks a chunk of the choices, and every block adds up all their counts.
SHORTEST_CHUNK, MOST_CHUNKS = 256, 128
VECTOR = 8  # Features in 16 bytes.


@dataclass(frozen=True)
class ForwardConfig(Generic[Gather, Plain]):
    up: Gather
    down: Plain


@dataclass(frozen=True)
class BackwardConfig(Generic[Gather, Plain]):
    """Each field is the GEMM that makes the gradient of its name."""

    dpreactivation: Gather
    dx: Plain
    dup: Gather
    ddown: Gather

"""When two appends agree: they write the same values, wherever no two tokens share a slot."""

import torch
from torch import Tensor

from dualpath.reference import rotary as reference
from dualpath.specs.rotary import AppendCall
from dualpath.verify import comparison
from dualpath.verify.comparison import Difference, Result


@torch.no_grad()
def append_differences(call: AppendCall, first: Result, second: Result) -> list[Difference]:
    a, b = first.outputs, second.outputs
    pages, page_size = call.k_cache.shape[:2]
    slots, writers = reference.slots_of(call).unique(return_counts=True)
    # Engines send their padding to one spare slot, where any token may win.
    contested = slots[(writers > 1) & (slots >= 0) & (slots < pages * page_size)]
    return [
        *_cache_differences("k_cache", a.k_cache, b.k_cache, contested),
        *_cache_differences("v_cache", a.v_cache, b.v_cache, contested),
        *comparison.differences("q", a.q, b.q),
        *comparison.differences("seqlens", a.seqlens, b.seqlens),
    ]


def _cache_differences(name: str, a: Tensor, b: Tensor, contested: Tensor) -> list[Difference]:
    """A cache is large, so only the slots whose bits differ are widened and compared."""
    bits = torch.uint8 if a.itemsize == 1 else torch.int16
    differs = (a.view(bits) != b.view(bits)).flatten(2).any(2).contiguous()
    differs.view(-1)[contested] = False
    places = differs.nonzero().tolist()
    rows = (x.view(bits)[differs].view(x.dtype) for x in (a, b))
    (found,) = comparison.differences(name, *rows)
    worst = [((*places[place[0]], *place[1:]), *pair) for place, *pair in found.worst]
    return [found._replace(total=a.numel(), worst=worst)]  # type: ignore[arg-type]

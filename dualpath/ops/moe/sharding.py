"""The ways to divide an expert layer among ranks with no communication: by tokens or experts."""

from dualpath.formats import QuantizedTensor
from dualpath.ops.moe.arguments import MoeArguments
from dualpath.runtime.registry import Split

_BY_TOKEN = ("x", "expert_ids", "expert_weights", "out")
_BY_EXPERT = ("up", "down", "up_bias", "down_bias")


def splits(args: MoeArguments) -> list[Split]:
    found = [Split(dict.fromkeys(_BY_TOKEN, 0), {"out": 0}, multiple=0)]
    if args.out is None and not any(isinstance(x, QuantizedTensor) for x in (args.up, args.down)):
        found.append(Split(dict.fromkeys(_BY_EXPERT, 0), {"out": "sum"}, localize=_with_own_ids))
    return found


def _with_own_ids(args: MoeArguments, index: int, shares: int) -> MoeArguments:
    """Other ranks' experts then fall outside the range, and add nothing."""
    return args._replace(expert_ids=args.expert_ids - index * args.up.shape[0])

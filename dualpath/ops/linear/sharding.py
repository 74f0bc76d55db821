"""The ways to divide a linear layer among ranks: by output features, input features or tokens."""

from typing import NamedTuple

from torch import Tensor

from dualpath.formats import QuantizedTensor
from dualpath.runtime.registry import Split


class LinearArguments(NamedTuple):
    """The fields are the arguments of `dualpath.linear`, which describes them."""

    x: Tensor
    weight: Tensor | QuantizedTensor
    bias: Tensor | None
    recipe: str | None


class Sharded:
    """What `runtime.sharding` asks of an op."""

    written = ()

    @staticmethod
    def prepare_shards(args: LinearArguments) -> LinearArguments:
        return args

    @staticmethod
    def buffers(args: LinearArguments) -> dict[str, Tensor]:
        return {}

    @staticmethod
    def splits(args: LinearArguments) -> list[Split]:
        by_tokens = [
            Split({"x": axis}, {"out": axis}, multiple=0) for axis in range(args.x.ndim - 1)
        ]
        if isinstance(args.weight, QuantizedTensor):
            return by_tokens
        return [
            Split({"weight": 0, "bias": 0}, {"out": -1}, multiple=0),
            Split({"x": -1, "weight": 1}, {"out": "sum"}, multiple=0, localize=_with_bias_once),
            *by_tokens,
        ]


def _with_bias_once(args: LinearArguments, index: int, shares: int) -> LinearArguments:
    """Every rank keeps the bias in its graph, so that all take part in reducing its gradient."""
    return args if args.bias is None or index == 0 else args._replace(bias=args.bias * 0)

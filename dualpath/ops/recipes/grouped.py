"""`grouped_gemm` with a recipe."""

from torch import Tensor

from dualpath.ops.grouped_gemm import validate
from dualpath.ops.grouped_gemm.api import FORWARD
from dualpath.ops.grouped_gemm.arguments import GemmArguments
from dualpath.ops.recipes import gemm, operands, table


def grouped_gemm(args: GemmArguments, recipe: str) -> Tensor:
    name, out = table.known_name(recipe), args.out
    args = args._replace(a=operands.autocast(args.a, args.b), out=None)
    operands.check_input("a", args.a)
    if args.columnwise:
        raise ValueError("columnwise can't be set with a recipe, which quantizes both operands")
    operands.check_weight("b", args.b, name, args.a, "a")

    def run(own: GemmArguments) -> Tensor:
        a, b = own.a, own.b
        assert isinstance(a, Tensor)
        validate.forward(own, has_recipe=True)
        weight = b.mT if isinstance(b, Tensor) else b
        return gemm.multiply(gemm.Arguments(a, weight, own.dtype, own.offsets, own.bias), name)

    result = operands.on_shards(FORWARD, args, run, args.a, args.b, args.offsets, args.bias)
    return operands.finished(result, out, args.b)

"""Branches, exits, hints, and what a launch or a warp is given to run with."""

from tests.emulator.decoding import instruction, integer, nothing
from tests.emulator.faults import Illegal, OverBudget
from tests.emulator.ordering import EARLIER_LAUNCH


@instruction(r"bra(?:.uni)?", control=True)
def bra(operands):
    target = operands.statement.scope.label(operands[0])
    return lambda warp, mask: warp.branch(mask, target)


@instruction(r"ret|exit", control=True)
def ret(operands):
    return lambda warp, mask: warp.exit(mask)


@instruction(r"trap", control=True)
def trap(operands):
    def run(warp, mask):
        raise Illegal("the kernel traps")

    return run


@instruction(r"prefetch.global.L[12]|prefetch(?:.param|.const)?.tensormap|nanosleep.u32")
@instruction(r"cp.async.bulk.prefetch(?:.tensor.[1-5]d)?.L2.global(?:.tile)?(?:.L2::cache_hint)?")
@instruction(r"griddepcontrol.launch_dependents")
def hint(operands):
    return nothing


@instruction(r"griddepcontrol.wait", control=True)
def wait_for_earlier_launches(operands):
    def run(warp, mask):
        warp.grid.has_waited = True
        warp.order.complete(mask, EARLIER_LAUNCH, warp.grid.started)

    return run


@instruction(r"setmaxnreg.(?P<action>inc|dec).sync.aligned.u32", converges="warp")
def setmaxnreg(operands, action):
    """Warps trade registers through their block's pool, which starts empty."""
    limit = integer(operands[0])
    if limit % 8 or not 24 <= limit <= 256:
        raise OverBudget(f"a thread can't have {limit} registers")

    def run(warp, mask):
        block, more = warp.block, limit - warp.register_limit
        if more and (more > 0) != (action == "inc"):
            raise Illegal(f"the warp has {warp.register_limit} registers a thread")
        warp.register_limit = limit
        first = warp.index // 4 * 4
        group = block.warps[first : first + 4]

        def is_granted():
            if more > block.spare_registers or any(x.register_limit != limit for x in group):
                return _check_pool(block)
            block.spare_registers -= more
            return True

        warp.wait(is_granted, lambda: f"its warpgroup, and {32 * more} spare registers")

    return run


def _check_pool(block):
    """A request can be met only if the other warps could shrink to make room for it."""
    start = block.grid.kernel.registers
    limits = [warp.register_limit for warp in block.warps]
    if start not in limits and sum(limits) > start * len(limits):
        raise OverBudget(
            f"the warpgroups ask for {limits[::4]} registers a thread, "
            f"and the block was launched with {start} a thread"
        )
    return False

"""Each kind of fault is planted in a few lines of PTX, and must be found under every schedule."""

import re
from typing import NamedTuple

import pytest
import torch

from tests.emulator import SCHEDULES, snippets
from tests.emulator.faults import (
    Deadlock,
    Freed,
    Illegal,
    OutOfBounds,
    OverBudget,
    Race,
    Unsupported,
    Unwritten,
)
from tests.emulator.snippets import run, wait

pytestmark = pytest.mark.offline


class Protocol(NamedTuple):
    """A correct kernel. Each line that ends in `// needed: words` can't be left out."""

    body: str
    options: dict = {}  # noqa: RUF012


_BULK_LOAD = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
_FILL_TILES = """
    st.shared.v4.b32 [own_shared], {0, 0, 0, 0};
    st.shared.v4.b32 [own_shared+2048], {0, 0, 0, 0};
    shr.u32 %r0, shared, 4;
"""
_ALLOCATE = """
    @first_warp tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [shared+8192], 32;
    bar.sync 0;
    ld.shared.b32 %r8, [shared+8192];
    and.b32 %r9, thread, 96;
    mad.lo.u32 %r9, %r9, 65536, %r8;
"""
_FREE = "@first_warp tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r8, 32;"
_STORE, _LOAD = (f"tcgen05.{name}.sync.aligned.32x32b.x1.b32" for name in ("st", "ld"))
_BEFORE, _AFTER = (f"tcgen05.fence::{side}_thread_sync;" for side in ("before", "after"))
# A product of 128 x 16 FP16 values with FP32 sums, and a descriptor's fields without a swizzle.
_PRODUCT, _OFFSETS = 8 << 24 | 2 << 17 | 1 << 4, 16 << 32 | 8 << 16

PROTOCOLS = {
    "block barrier": Protocol("""
        st.shared.b32 [own_shared], thread;
        bar.sync 0;  // needed: not ordered|nothing had written
        xor.b32 %r0, own_shared, 512;
        ld.shared.b32 %r1, [%r0];
        bar.sync 0;  // needed: is not ordered after the (read|write)
        st.shared.b32 [own_shared], %r1;
        st.global.b32 [own_global], %r1;
    """),
    "lanes of a warp": Protocol("""
        st.shared.b32 [own_shared], thread;
        bar.warp.sync -1;  // needed: lane 0 .*not ordered after the write.*lane 1
        xor.b32 %r0, own_shared, 16;
        ld.shared.b32 %r1, [%r0];
    """),
    "one lane arrives for its warp": Protocol(f"""
        @leader mbarrier.init.shared.b64 [shared+8192], 1;
        bar.sync 0;  // needed: initialis
        @first_warp st.shared.b32 [own_shared], thread;
        bar.warp.sync -1;  // needed: not ordered after the write
        @leader mbarrier.arrive.shared.b64 _, [shared+8192];  // needed: lacks 1 of 1 arrivals
        {wait("shared+8192")}  // needed: not ordered|nothing had written
        ld.shared.b32 %r1, [shared+16];
        st.global.b32 [own_global], %r1;
    """),
    "phases of an mbarrier": Protocol(f"""
        @!leader ret;
        mbarrier.init.shared.b64 [shared], 1;
        mbarrier.arrive.shared.b64 _, [shared];
        {wait("shared")}  // needed: no wait for the end of the last phase
        mbarrier.arrive.shared.b64 _, [shared];
    """),
    "cp.async": Protocol("""
        cp.async.cg.shared.global [own_shared], [own_global], 16;
        cp.async.commit_group;  // needed: a copy in flight
        cp.async.cg.shared.global [own_shared+2048], [own_global], 16;
        cp.async.commit_group;  // needed: in flight
        cp.async.wait_group 1;  // needed: a copy in flight
        ld.shared.b32 %r1, [own_shared];
        cp.async.wait_all;  // needed: exits with the copy
    """),
    "bulk load": Protocol(f"""
        @leader mbarrier.init.shared.b64 [shared+8192], 1;
        @leader fence.mbarrier_init.release.cluster;  // needed: passed the initialisation
        bar.sync 0;
        @leader mbarrier.arrive.expect_tx.shared.b64 _, [shared+8192], 1024;
        @leader {_BULK_LOAD} [shared], [global], 1024, [shared+8192];  // needed: 1024 bytes
        {wait("shared+8192")}  // needed: the copy that signals
        ld.shared.b32 %r1, [own_shared];
    """),
    "bulk store": Protocol("""
        st.shared.v4.b32 [own_shared], {1, 2, 3, 4};
        fence.proxy.async.shared::cta;  // needed: no fence.proxy.async
        bar.sync 0;
        @leader cp.async.bulk.global.shared::cta.bulk_group [global], [shared], 1024;
        cp.async.bulk.commit_group;  // needed: exits without having waited
        cp.async.bulk.wait_group.read 0;  // needed: exits without having waited
    """),
    "flag in global memory": Protocol(
        """
        @!first_block bra READER;
        st.global.b32 [own_global+4], thread;
        bar.sync 0;  // needed: not ordered after the write
        fence.acq_rel.gpu;  // needed: not ordered after the write
        @leader st.relaxed.gpu.global.b32 [global], 1;  // needed: a new value at
        ret;
        READER: ld.acquire.gpu.global.b32 %r0, [global];
        setp.eq.u32 %p0, %r0, 0;
        @%p0 bra READER;  // needed: not ordered
        ld.global.b32 %r1, [own_global+4];
        """,
        {"blocks": 2},
    ),
    "cluster": Protocol(
        """
        st.shared.b32 [own_shared], thread;
        barrier.cluster.arrive; barrier.cluster.wait;  // needed: not ordered|nothing had written
        xor.b32 %r0, %cluster_ctarank, 1;
        mapa.shared::cluster.u32 %r0, own_shared, %r0;
        ld.shared::cluster.b32 %r1, [%r0];
        st.shared.b32 [own_shared+4], %r1;
        add.u32 %r1, %r1, 1;
        barrier.cluster.arrive; barrier.cluster.wait;  // needed: has exited
        """,
        {"blocks": 2, "cluster": (2, 1, 1)},
    ),
    "wgmma": Protocol(
        f"""
        {_FILL_TILES}
        mad.wide.u32 %d0, %r0, 1, {_OFFSETS};
        fence.proxy.async;  // needed: no fence.proxy.async
        bar.sync 0;
        wgmma.fence.sync.aligned;  // needed: no wgmma.fence
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{%r4, %r5, %r6, %r7}},
            %d0, %d0, 0, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned;  // needed: no wgmma.wait_group
        wgmma.wait_group.sync.aligned 0;  // needed: no wgmma.wait_group
        st.global.b32 [own_global], %r4;
        bar.sync 0;  // needed: a wgmma of warp
        st.shared.b32 [own_shared], 1;
        """,
        {"warps": 4},
    ),
    "tcgen05": Protocol(
        f"""
        {_FILL_TILES}
        mad.wide.u32 %d0, %r0, 1, {1 << 46 | _OFFSETS};
        @leader mbarrier.init.shared.b64 [shared+8200], 1;
        @leader fence.mbarrier_init.release.cluster;
        fence.proxy.async;  // needed: no fence.proxy.async
        {_ALLOCATE}
        {_STORE} [%r9], {{thread}};
        tcgen05.wait::st.sync.aligned;  // needed: a tcgen05.st
        {_BEFORE}  // needed: a tcgen05.st
        bar.sync 0;
        {_AFTER}  // needed: a tcgen05.st
        @leader tcgen05.mma.cta_group::1.kind::f16 [%r8], %d0, %d0, {_PRODUCT}, 0;
        @leader tcgen05.commit.cta_group::1.mbarrier::arrive::one.b64 [shared+8200];
        {wait("shared+8200")}  // needed: a tcgen05.mma
        {_AFTER}  // needed: a tcgen05.mma
        {_LOAD} {{%r1}}, [%r9];
        tcgen05.wait::ld.sync.aligned;  // needed: no tcgen05.wait::ld
        st.global.b32 [own_global], %r1;
        {_BEFORE}  // needed: tcgen05.dealloc.*after the read
        bar.sync 0;  // needed: tcgen05.dealloc|does not hold
        {_AFTER}  // needed: tcgen05.dealloc.*after the read
        {_FREE}  // needed: still allocated
        """,
        {"warps": 4},
    ),
    "setmaxnreg": Protocol(
        """
        setp.lt.u32 %p0, thread, 128;
        @%p0 setmaxnreg.dec.sync.aligned.u32 40;  // needed: spare registers
        @!%p0 setmaxnreg.inc.sync.aligned.u32 88;
        bar.sync 0;
        """,
        {"warps": 8},
    ),
}
DELETIONS = [
    pytest.param(protocol, number, found[1], id=f"{name}, line {number}")
    for name, protocol in PROTOCOLS.items()
    for number, line in enumerate(protocol.body.splitlines())
    if (found := re.search(r"// needed: (.*)", line))
]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_correct_kernel_runs_to_its_end(name, schedule):
    tensor = torch.zeros(128, 4, dtype=torch.int32)
    device = snippets.device_with(tensor, schedule=schedule)
    launch = snippets.launch(PROTOCOLS[name].body, tensor, **PROTOCOLS[name].options)
    device.run(launch)
    assert device.counts["ret"] >= launch.grid[0] * launch.block[0] // 32


@pytest.mark.parametrize(("protocol", "number", "words"), DELETIONS)
def test_a_kernel_without_a_needed_line_is_caught_under_every_schedule(protocol, number, words):
    lines = protocol.body.splitlines()
    body = "\n".join(lines[:number] + lines[number + 1 :])
    for schedule in SCHEDULES:
        with pytest.raises((Race, Deadlock, Unwritten, Freed, Illegal), match=f"(?s){words}"):
            run(body, schedule=schedule, **protocol.options)


_SQUARE = "mbarrier.init.shared.b64 [shared], 1;"
FAULTS = {
    "past a tensor": ("ld.global.b32 %r0, [global+2048];", OutOfBounds, "0 bytes past the int32"),
    "before a tensor": ("st.global.b32 [own_global+-4], 0;", OutOfBounds, "no tensor holds"),
    "past shared memory": ("st.shared.b32 [shared+16384], 0;", OutOfBounds, "of shared memory"),
    "misaligned": ("ld.global.v2.b32 {%r0, %r1}, [global+4];", Illegal, "misaligned"),
    "unwritten shared memory": (
        "ld.shared.b32 %r0, [shared]; add.u32 %r0, %r0, 1;",
        Unwritten,
        "byte 1024 of shared memory",
    ),
    "unwritten, then copied": (
        "ld.shared.b32 %r0, [own_shared]; st.shared.b32 [own_shared+4], %r0;"
        "ld.shared.b32 %r0, [own_shared+4]; st.global.b32 [own_global], %r0;",
        Unwritten,
        "of shared memory",
    ),
    "a store on an mbarrier": (
        f"@leader {_SQUARE} @leader st.shared.b32 [shared], 0;",
        Race,
        "a live mbarrier",
    ),
    "too many arrivals": (
        f"@leader {_SQUARE} @leader mbarrier.arrive.shared.b64 _, [shared], 2;",
        Illegal,
        "too much arrives",
    ),
    "unwritten tensor memory": (f"{_ALLOCATE} {_LOAD} {{%r0}}, [%r9];", Unwritten, "column 0"),
    "past an allocation": (f"{_ALLOCATE} {_STORE} [%r9+32], {{0}};", OutOfBounds, "columns 32"),
    "another warp's lanes": (f"{_ALLOCATE} {_STORE} [%r8], {{0}};", Illegal, "can't reach lane 0"),
    "freed tensor memory": (
        f"{_ALLOCATE} {_FREE} bar.sync 0; {_STORE} [%r9], {{0}};",
        Freed,
        "does not hold",
    ),
    "too much tensor memory": (
        _ALLOCATE + _ALLOCATE.replace("8192], 32", "8196], 512"),
        OverBudget,
        "holds 32 columns",
    ),
    "too many registers": (
        "setmaxnreg.inc.sync.aligned.u32 72;",
        OverBudget,
        "launched with 64 a thread",
    ),
    "a barrier that is too large": ("bar.sync 1, 96;", Deadlock, "warp 0, 1 waits for barrier 1"),
    "unknown instruction": ("sin.approx.f32 %r0, %r1;", Unsupported, "sin.approx.f32"),
    "unknown modifier": ("add.sat.s32 %r0, %r1, 1;", Unsupported, "add.sat.s32"),
    "unknown register": ("mov.u32 %r0, %clock;", Unsupported, "%clock"),
    "unknown bit of an instruction descriptor": (
        f"@leader tcgen05.mma.cta_group::1.kind::f16 [0], 0, 0, {_PRODUCT | 1 << 13}, 0;",
        Unsupported,
        "instruction descriptor",
    ),
    "unknown bit of a matrix descriptor": (
        f"@leader tcgen05.mma.cta_group::1.kind::f16 [0], {9 << 46}, 0, {_PRODUCT}, 0;",
        Unsupported,
        "matrix descriptor",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    body, fault, words = FAULTS[name]
    with pytest.raises(fault, match=words):
        run(body)


def test_a_fault_says_where_it_is():
    place = r"in snippet, block 0, warp 1, line \d+: @!first_warp st.shared.b32 \[shared\+-4\], 0"
    with pytest.raises(OutOfBounds, match=place):
        run("@!first_warp st.shared.b32 [shared+-4], 0;")


@pytest.mark.parametrize(
    ("gpu", "options", "words"),
    [
        ("sm_120", {"shared_bytes": 100 * 1024}, "shared memory; the part has 101376"),
        ("sm_100", {"warps": 16, "registers": 129}, "needs 69632 registers"),
        ("sm_90", {"blocks": 4, "cluster": (4, 1, 1), "shared_bytes": 200_000}, "holds 2"),
    ],
)
def test_a_launch_that_the_part_cannot_hold_is_refused(gpu, options, words):
    tensor = torch.zeros(4)
    with pytest.raises(OverBudget, match=words):
        snippets.device_with(tensor, gpu).run(snippets.launch("", tensor, **options))


_INCREMENT = """
    ld.global.b32 %r0, [own_global];
    add.u32 %r0, %r0, 1;
    st.global.b32 [own_global], %r0;
"""


def test_an_overlapping_launch_must_wait_for_the_one_before():
    tensor = torch.zeros(64, 4, dtype=torch.int32)
    device, first = snippets.device_with(tensor), snippets.launch(_INCREMENT, tensor)
    device.run(first, snippets.launch(f"griddepcontrol.wait; {_INCREMENT}", tensor, overlaps=True))
    assert (tensor[:, 0] == 2).all()
    with pytest.raises(Race, match="an earlier launch"):
        device.run(first, first._replace(overlaps=True))


def test_a_workspace_is_unwritten_until_a_kernel_or_torch_writes_it():
    tensor = torch.empty(64, 4, dtype=torch.int32)
    device, increment = (
        snippets.device_with(tensor, empty=True),
        snippets.launch(_INCREMENT, tensor),
    )
    with pytest.raises(Unwritten, match=r"tensor of shape \(64, 4\)"):
        device.run(increment)
    device.run(snippets.launch("st.global.b32 [own_global], -1;", tensor))
    device.run(increment)
    assert not tensor[:, 0].any()
    beside = snippets.launch(_INCREMENT.replace("own_global", "own_global+4"), tensor)
    with pytest.raises(Unwritten):
        device.run(beside)
    tensor.fill_(4)
    device.run(beside)
    assert (tensor[:, 1] == 5).all()


def test_a_tensor_must_outlive_its_launch():
    tensor = torch.zeros(64, 4, dtype=torch.int32)
    device, launch = snippets.device_with(tensor), snippets.launch(_INCREMENT, tensor)
    del tensor
    with pytest.raises(Freed, match="is gone"):
        device.run(launch)

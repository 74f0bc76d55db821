"""Four gloo ranks on the loopback interface, which start once and run many cases."""

import datetime
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor, wait

import torch
import torch.distributed as dist

import dualpath

# In all but the last group, a rank's number in the group differs from that in the world.
_MEMBERS = {1: [3], 2: [1, 3], 3: [1, 2, 3], 4: [0, 1, 2, 3]}
_groups = {}


class Ranks:
    def __init__(self, folder):
        # Ranks are forked from a process that has done the slow imports, and has not touched CUDA.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "dualpath", "pytest"])
        self.pools = [ProcessPoolExecutor(1, context) for _ in range(max(_MEMBERS))]
        _finish([pool.submit(_join, rank, folder) for rank, pool in enumerate(self.pools)])

    def run(self, size, function, *args, path="auto", **kwargs):
        """Calls `function(group, ...)` on each rank of a group of `size`. Returns the results."""
        call = size, path, function, args, kwargs
        return _finish([self.pools[rank].submit(_call, *call) for rank in _MEMBERS[size]])

    def stop(self):
        _finish([pool.submit(dist.destroy_process_group) for pool in self.pools])
        for pool in self.pools:
            pool.shutdown()


def _finish(futures):
    wait(futures)
    return [future.result() for future in futures]


def _join(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    # One rank may wait while another compiles its kernels.
    timeout = datetime.timedelta(seconds=240)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, max(_MEMBERS), rank)
    _groups.update({size: dist.new_group(ranks, timeout) for size, ranks in _MEMBERS.items()})


def _call(size, path, function, args, kwargs):
    torch.manual_seed(0)  # Every rank draws the same batch.
    with dualpath.force(path):
        return function(_groups[size], *args, **kwargs)


def group_of(size):
    """Within a rank, the group of that size."""
    return _groups[size]

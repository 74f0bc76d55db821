"""Context and expert parallelism on `torch.distributed`."""

from dualpath.distributed.attention import ring_attention
from dualpath.distributed.experts import moe
from dualpath.distributed.shards import shard, shard_positions, unshard

__all__ = ["moe", "ring_attention", "shard", "shard_positions", "unshard"]

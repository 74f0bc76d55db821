"""The warps of the GEMMs around the activation, which apply it or its gradient in registers.

The four lanes of a row trade their pairs, so that each has 16 bytes of one row of a unit.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from cutlass import Boolean, Float32, Int32, cute

from dualpath.cute_kernels.common import elements, lanes, mma, ptx
from dualpath.cute_kernels.common.control import repeat
from dualpath.cute_kernels.common.integers import divide, divide_up
from dualpath.cute_kernels.grouped_gemm.common.epilogue import AccumulatorHook, Fragment
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.moe.common.config import VECTOR
from dualpath.cute_kernels.grouped_gemm.moe.common.gate import hidden_address
from dualpath.cute_kernels.grouped_gemm.moe.common.routing import word
from dualpath.cute_kernels.grouped_gemm.moe.sm80.config import UNIT
from dualpath.cute_kernels.grouped_gemm.moe.sm80.stages import GateStages
from dualpath.cute_kernels.grouped_gemm.sm80.mainloop import DecodingWarp, PlainWarp, Warp
from dualpath.specs.activations import first_operand_column

Words = Sequence[Int32]


class _GateWarp(Warp):
    stages: GateStages

    def store(self, tile: WorkTile) -> None:
        """To keep the code short, it loops over M tiles and moves their results down."""
        config = self.config
        hook = AccumulatorHook.load(config, self.stages.args, tile._replace(feature=Int32(0)))
        m_tiles = range(config.m_tiles(config.tokens))
        rounded = [x for m_tile in m_tiles for x in self._rounded(hook, tile, m_tile)]
        held, each = cute.make_rmem_tensor(len(rounded), Int32), len(rounded) // len(m_tiles)
        for i, pair in enumerate(rounded):
            held[i] = pair

        def store_first(token: Int32) -> None:
            lane = ptx.lane_idx_volatile()
            token += (lane >> 2) + 4 * (lane & 2)
            n_tiles = [[held[i], held[i + 1]] for i in range(0, each, 2)]
            self._store_row(tile, tile.row + token, token < tile.rows, VECTOR * (lane & 1), n_tiles)
            for i in range(each, len(rounded)):
                held[i - each] = held[i]

        repeat(self.first_token, tile.rows, self._m_tile_token(1), store_first)

    def _rounded(self, hook: AccumulatorHook, tile: WorkTile, m_tile: int) -> list[Int32]:
        """Returns each N tile's pair of the upper row, and then of the lower."""
        whole, values = self._fragment(m_tile), list[Float32]()
        for first in range(0, self.config.warp_features, UNIT):
            feature = self.stages.feature_of(tile, self.first_feature + self._line(first))
            unit = whole.acc[first // 2 : (first + UNIT) // 2]
            values += hook.apply(Fragment(unit, whole.first_token, feature))
        return elements.narrow(values, self.config.dtype)

    def _store_row(
        self, tile: WorkTile, row: Int32, exists: Boolean, right: Int32, n_tiles: Sequence[Words]
    ) -> None:
        """Stores this lane's vectors, which start `right` features into their units."""
        raise NotImplementedError


class _ForwardWarp(_GateWarp):
    """Each even unit of its features is followed by the one that has the other operands."""

    @classmethod
    def create(cls, stages: Any) -> Any:
        warp, apart = super().create(stages), stages.config.operands_apart
        hidden = warp.first_feature >> 1
        return dataclasses.replace(warp, first_feature=hidden + (hidden & -apart))

    def _line(self, feature: int) -> int:
        apart, (pair, operand) = self.stages.config.operands_apart, divmod(feature // UNIT, 2)
        return first_operand_column(pair * UNIT, apart) + operand * apart + feature % UNIT

    def _store_row(
        self, tile: WorkTile, row: Int32, exists: Boolean, right: Int32, n_tiles: Sequence[Words]
    ) -> None:
        config, hidden, line = self.stages.config, self.stages.hidden, self.first_feature
        first = (tile.feature + line + (line & config.operands_apart - 1) >> 1) + right
        within_units = 0 < config.activation.interleave < UNIT
        for pair in range(len(n_tiles) // 4):
            a, b, c, d = n_tiles[4 * pair : 4 * pair + 4]
            sources = ((a, c), (b, d)) if within_units else ((a, b), (c, d))
            operands, feature = [_own_vector(*each) for each in sources], first + UNIT * pair
            inside, kept = exists & (feature < hidden.inner), hidden.preactivation
            offsets = self.stages.gate.operand_offsets(hidden, row, feature)
            for offset, words in zip(offsets, operands, strict=True):
                ptx.store_if(inside & (kept != 0), kept + offset, 16, words)
            results = self.stages.gate.forward(*operands)
            ptx.store_if(inside, hidden_address(hidden, row, feature), 16, results)


class _BackwardWarp(_GateWarp, PlainWarp):
    def _store_row(
        self, tile: WorkTile, row: Int32, exists: Boolean, right: Int32, n_tiles: Sequence[Words]
    ) -> None:
        stages, hidden, first = self.stages, self.stages.hidden, tile.feature + self.first_feature
        width, kept = stages.config.dot_features, hidden.preactivation
        units = []
        for feature in (first + right + i for i in range(0, width, UNIT)):
            inside = exists & (feature < hidden.inner)
            offsets = stages.gate.operand_offsets(hidden, row, feature)
            units.append(
                (feature, inside, offsets, [ptx.load_if(inside, kept + x, 16) for x in offsets])
            )
        address = word(stages.gather.routing.weight_of_row, row)
        weight, dot = elements.load_one(address, exists, torch.float32), Float32(0)
        for i, (feature, inside, offsets, operands) in enumerate(units):
            dhidden = _own_vector(*n_tiles[2 * i : 2 * i + 2])
            found = stages.gate.backward(operands[0], operands[1], dhidden, weight)
            for offset, words in zip(offsets, found.dpreactivation, strict=True):
                ptx.store_if(inside, hidden.dpreactivation + offset, 16, words)
            weighted = inside & (hidden.hidden != 0)
            ptx.store_if(weighted, hidden_address(hidden, row, feature), 16, found.weighted_hidden)
            dot += ptx.select(inside, found.dot, 0)
        words = elements.narrow([lanes.reduce(dot, operator.add, [1])], torch.float32)
        part = elements.matrix_offset(row, divide(first, width), divide_up(hidden.inner, width))
        ptx.store_if(
            exists & (right == 0) & (first < hidden.inner), hidden.dots + 4 * part, 4, words
        )


class _PlainForwardWarp(_ForwardWarp, PlainWarp):
    pass


class _DecodingForwardWarp(_ForwardWarp, DecodingWarp):
    pass


def _own_vector(left: Words, right: Words) -> list[Int32]:
    """Of two N tiles, odd lanes get the right one. A row's last two lanes get the lower row."""
    upper, lower = (mma.join_pairs(*pairs) for pairs in zip(left, right, strict=True))
    even, odd = (mma.join_pairs(*pairs, distance=2) for pairs in zip(upper, lower, strict=True))
    return [even[0], odd[0], even[1], odd[1]]


def gate_warp(stages: GateStages) -> Warp:
    config = stages.config
    forward = _DecodingForwardWarp if config.storage.decoded else _PlainForwardWarp
    return (_BackwardWarp if config.backward else forward).create(stages)

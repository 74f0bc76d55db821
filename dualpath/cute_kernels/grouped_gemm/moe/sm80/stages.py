"""The warp-MMA GEMM's pipeline, with the rows of one operand gathered by token."""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64, cute

from dualpath.cute_kernels.common import ptx
from dualpath.cute_kernels.common.integers import divide
from dualpath.cute_kernels.grouped_gemm.common.arguments import Arguments
from dualpath.cute_kernels.grouped_gemm.common.memory import Region
from dualpath.cute_kernels.grouped_gemm.common.scheduler import WorkTile
from dualpath.cute_kernels.grouped_gemm.moe.common.arguments import Hidden, Routing
from dualpath.cute_kernels.grouped_gemm.moe.common.gate import Gate
from dualpath.cute_kernels.grouped_gemm.moe.common.routing import word
from dualpath.cute_kernels.grouped_gemm.moe.sm80.config import STRIP, GateConfig, GradientConfig
from dualpath.cute_kernels.grouped_gemm.sm80.config import THREADS
from dualpath.cute_kernels.grouped_gemm.sm80.stages import Panel, Stages

_CHUNK = 16


@dataclass(frozen=True)
class _Gather:
    """Loads a panel as `Panel.start_load` does, but each row from its token's."""

    panel: Panel
    routing: Routing
    tokens: cute.Tensor  # This thread copies 16 bytes of each of these.

    @staticmethod
    def create(panel: Panel, routing: Routing) -> "_Gather":
        copies = panel.rows * panel.row_bytes // (_CHUNK * THREADS)
        return _Gather(panel, routing, cute.make_rmem_tensor(copies, Int32))

    def look_up(self, tile: WorkTile, first: Int32 | int) -> None:
        """Reads the tokens of the tile's rows from `first` on."""
        for i, lower in enumerate(self._lowers()):
            row = first + self._place()[0] + lower
            address = word(self.routing.token_of_row, tile.row + row)
            (self.tokens[i],) = ptx.load_if(row < tile.rows, address, 4)

    def start_load(self, stage: Int32, source: Region) -> None:
        """`source` starts at token 0, but counts the rows from those that were looked up."""
        row, byte = self._place()
        mine, target = source.moved(0, byte), stage + self.panel.offset(row, byte)
        rows = ptx.select(mine.bytes > 0, mine.rows - row, 0)
        for i, lower in enumerate(self._lowers()):
            address = mine.address + Int64(self.tokens[i]) * mine.row_stride
            ptx.cp_async_if(
                lower < rows, target + lower * self.panel.row_bytes, address, l2_prefetch=128
            )

    def _place(self) -> tuple[Int32, Int32]:
        byte = _CHUNK * cute.arch.thread_idx()[0]
        return divide(byte, self.panel.row_bytes), byte & self.panel.row_bytes - 1

    def _lowers(self) -> range:
        return range(0, self.panel.rows, _CHUNK * THREADS // self.panel.row_bytes)


@dataclass(frozen=True)
class GatherStages(Stages):
    hidden: Hidden
    gather: _Gather

    @classmethod
    def of_layer(
        cls, shared: Any, config: Any, args: Arguments, routing: Routing, hidden: Hidden
    ) -> Any:
        plain = Stages.allocate(shared, config, args)
        gathers_right = isinstance(config, GradientConfig) and not config.transposed
        gather = _Gather.create(plain.weights if gathers_right else plain.tokens, routing)
        return cls(config, args, plain.base, plain.tokens, plain.weights, hidden, gather)

    def start_tile(self, tile: WorkTile) -> None:
        self.gather.look_up(tile, 0)
        super().start_tile(tile)


@dataclass(frozen=True)
class GradientStages(GatherStages):
    """K runs over the rows, so each step has other tokens. They are looked up a step ahead."""

    def start_load(self, tile: WorkTile, step: Int32) -> None:
        stage, panels = self.of(step), (self.tokens, self.weights)
        rest = tile._replace(row=Int32(0), rows=tile.rows - step * self.config.tile_k)
        by_row, by_token = self._sources(tile), self._sources(rest)
        gathered = panels.index(self.gather.panel)
        self.gather.start_load(stage, by_token[gathered])
        panels[1 - gathered].start_load(stage, by_row[1 - gathered], step)
        ptx.cp_async_commit_group()
        self.gather.look_up(tile, (step + 1) * self.config.tile_k)


@dataclass(frozen=True)
class GateStages(GatherStages):
    config: GateConfig

    @property
    def gate(self) -> Gate:
        return Gate(self.config.activation, self.config.dtype)

    def feature_of(self, tile: WorkTile, line: Any) -> Int32:
        """Returns the row of the weights that a line of a stage holds."""
        if not self.config.strips_are_operands:
            return tile.feature + line
        gate, linear = self.gate.operand_columns(tile.feature >> 1, self.hidden.inner)
        return ptx.select(Int32(line) < STRIP, gate, linear - STRIP) + line

    def start_load(self, tile: WorkTile, step: Int32) -> None:
        config, stage, panel = self.config, self.of(step), self.weights
        tokens, _ = self._sources(tile._replace(row=Int32(0)))
        self.gather.start_load(stage, tokens.moved(0, step * config.token_row_bytes))
        thread = cute.arch.thread_idx()[0]
        if panel.transposed:
            line = thread * (_CHUNK // 2) & config.features - 1
            panel.start_load(stage, self._sources(self._for_line(tile, line))[1], step)
        else:
            for line in (0, STRIP):
                strip = Panel(panel.start + line * panel.row_bytes, STRIP, panel.line_bytes, False)
                own = tile._replace(feature=self.feature_of(tile, line))
                strip.start_load(stage, self._sources(own)[1], step)
        if config.scale_bytes:
            self._start_scales(self._for_line(tile, thread), step, stage + panel.end)
        ptx.cp_async_commit_group()

    def _for_line(self, tile: WorkTile, line: Int32) -> WorkTile:
        """Returns a tile of neighbouring features that has the right one at `line`."""
        return tile._replace(feature=self.feature_of(tile, line) - line)

"""Chooses how a GEMM on tensor cores is cut into tiles, from its shape and the GPU's architecture alone."""

from typing import NamedTuple

from dlcore.backends.cuda.kernel import Resources
from dlcore.backends.cuda.target import TENSOR_CORE_CAPABILITY, Version
from dlcore.backends.memory import ceil_div, round_up

_WARP = 32
_ROW_BYTES = 128  # of a panel in shared memory, which is one step along K
_HOPPER = (9, 0)
# An H100's stand for every card's, so that all cards of one architecture sum in the same order.
_MULTIPROCESSORS = 132
_REGISTERS, _SHARED_BYTES, _RESERVED_BYTES = 64 << 10, 228 << 10, 1 << 10
_FEWEST_STEPS_IN_A_SPLIT = 4
# A part's sums move as much as several steps do. Shorter parts pay only to give each multiprocessor a block.
_AMPLE_STEPS = 16
# These have shared memory for two blocks of the largest tile. The others have room for one.
_DATA_CENTRE = {(8, 0), _HOPPER, (10, 0), (10, 3)}
# The most shared memory that one block may have.
_BLOCK_BYTES, _OTHERS_BLOCK_BYTES = {(8, 0): 163 << 10, _HOPPER: 227 << 10}, 99 << 10
_WAVES = (1, 0.5, 2)


class Problem(NamedTuple):
    """Describes `stack` GEMMs of (m, k) @ (k, n). With `can_split`, parts of K may be summed apart."""

    m: int
    n: int
    k: int
    is_b_k_major: bool
    is_aligned: bool  # Otherwise operands pass through registers.
    stack: int = 1
    can_split: bool = False
    itemsize: int = 2  # of the operands: 4 in tf32

    @property
    def panel(self) -> int:
        return _ROW_BYTES // self.itemsize

    @property
    def steps(self) -> int:
        return ceil_div(self.k, self.panel)


class Tile(NamedTuple):
    """Describes a block's share of the result, and how it works on it: see `kernels/gemm.cuh`.

    `waves` is how many times over the parts of a split K fill the GPU.
    """

    m: int
    n: int
    warps_m: int
    warps_n: int
    stages: int
    wgmma: bool = False
    in_flight: int = 0
    waves: float = 1

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * _WARP

    def count(self, problem: Problem) -> int:
        return problem.stack * ceil_div(problem.m, self.m) * ceil_div(problem.n, self.n)

    def resources(self, problem: Problem) -> Resources:
        rows_of_b = self.n if problem.is_b_k_major else round_up(self.n, problem.panel)
        stages = self.stages if problem.can_split else min(self.stages, problem.steps)
        buffers = stages * (self.m + rows_of_b) * _ROW_BYTES
        epilogue = self.m * (self.n + 8) * problem.itemsize + self.threads * 64  # the result, and its sums
        shared_bytes = max(buffers, epilogue)
        # The registers that a thread needs beside its accumulators, with room to spare so that none spills.
        others = (56 if self.wgmma else 96) + (0 if problem.is_aligned else 64)
        registers = self.m * self.n + others * self.threads
        blocks = max(1, min(_REGISTERS // registers, _SHARED_BYTES // (shared_bytes + _RESERVED_BYTES)))
        capability = _HOPPER if self.wgmma else TENSOR_CORE_CAPABILITY
        return Resources(self.threads, blocks, shared_bytes, capability, self.wgmma)

    def steps_in_a_split(self, problem: Problem) -> int:
        """Returns the length of the parts that K is cut into, so that their blocks fill the GPU."""
        filling = int(self.waves * _MULTIPROCESSORS) * self.resources(problem).blocks // self.count(problem)
        one_each = int(self.waves * _MULTIPROCESSORS) // self.count(problem)
        ample = min(_AMPLE_STEPS, ceil_div(problem.steps, max(one_each, 1))) if problem.is_aligned else 0
        return max(ceil_div(problem.steps, max(filling, 1)), ample, _FEWEST_STEPS_IN_A_SPLIT)


def _width(problem: Problem) -> int:
    return next((n for n in (16, 32, 64) if problem.n <= n), 128)


def _has_room(problem: Problem, n: int) -> bool:
    """Returns whether a thread may hold 128 sums. Beside them, tf32's forward pass spills registers."""
    return n < 128 or problem.itemsize == 2 or not problem.is_b_k_major


def tile_for(problem: Problem, capability: Version) -> Tile:
    """Returns the largest tile that the GEMM fills, with at least eight warps a multiprocessor."""
    n = _width(problem)
    if not problem.is_aligned:
        return Tile(64, min(n, 64), 4, 1, 2)
    if n < 64:
        return Tile(128, n, 4, 1, 3 if capability in _DATA_CENTRE else 2)
    tile = Tile(128, n, 2 if capability in _DATA_CENTRE and _has_room(problem, n) else 4, 2, 3)
    return tile if problem.can_split or tile.count(problem) >= _MULTIPROCESSORS else Tile(64, 64, 2, 2, 3)


def tiles_to_time(problem: Problem, capability: Version) -> list[Tile]:
    """Returns the tiles that `dlcore tune` tries, the usual one first. Only these may use `wgmma`."""
    n = _width(problem)
    # Each is the rows, the warps along M and N, and the stages.
    if problem.is_aligned:
        by_mma = [(128, 4, 1, 3), (256, 8, 1, 2), *[(128, 2, 2, 3)] * (n >= 64)] * _has_room(problem, n)
        by_mma += [(128, 4, 2, 3), (128, 4, 2, 2)] * (n >= 64)
        by_wgmma = [(64, 4, 1, 4), (128, 4, 1, 2), (128, 4, 1, 3), (128, 8, 1, 3), (256, 8, 1, 2)]
    else:
        n = min(n, 64)
        by_mma = by_wgmma = [(64, 4, 1, 2), (128, 8, 1, 2), (128, 4, 1, 2)]
    is_large = problem.is_aligned and n >= 64
    tiles = [tile_for(problem, capability), *(Tile(x[0], n, *x[1:]) for x in by_mma)]
    tiles += [Tile(64, 64, 2, 2, 3)] * is_large
    if capability == _HOPPER and problem.itemsize == 2:  # In tf32, wgmma cannot read MN-major operands.
        deep = [(256, n), *[(128, 256)] * (problem.n >= 256)] * is_large
        tiles += [Tile(x[0], n, *x[1:], wgmma=True) for x in by_wgmma]
        tiles += [Tile(*shape, 8, 1, 4, wgmma=True, in_flight=1) for shape in deep]
    room = _BLOCK_BYTES.get(capability, _OTHERS_BLOCK_BYTES)
    distinct: dict[tuple[Tile, int], Tile] = {}
    for tile in tiles:
        if tile.resources(problem).shared_bytes <= room:
            for waves in _WAVES if problem.can_split else (1,):
                split = tile._replace(waves=waves)
                distinct.setdefault((tile, min(split.steps_in_a_split(problem), problem.steps)), split)
    return list(distinct.values())

"""The processor that kernels are built for. Numba's own `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` apply."""

import os

import llvmlite.binding as llvm

TRIPLE = llvm.get_process_triple()
NAME = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get(
    "NUMBA_CPU_FEATURES", "" if NAME == "generic" else llvm.get_host_cpu_features().flatten()
)
IS_X86 = TRIPLE.startswith("x86")
HAS_MASKS = "+avx512f" in FEATURES.split(",")


def _vector_registers() -> tuple[int, int]:
    if forced := os.environ.get("DLCORE_TEST_VECTORS"):  # Lets tests run NEON's shapes on any machine.
        lanes, registers = map(int, forced.split("x"))
        return lanes, registers
    if not IS_X86:
        return 4, 32
    return (16, 32) if HAS_MASKS else (8, 16) if {"+avx", "+avx2"} & set(FEATURES.split(",")) else (4, 16)


# Floats in a vector, and how many vectors the registers hold.
LANES, REGISTERS = _vector_registers()

# A matrix product keeps a tile of sums in registers. For each width in vectors: the heights it may have.
TILES = (
    {4: (6, 4, 2), 3: (8, 4), 2: (8, 4, 1), 1: (8, 4, 1)} if REGISTERS == 32 else {2: (6, 4, 2), 1: (8, 4, 1)}
)
PANEL = max(TILES) * LANES  # the columns of the widest tile
TILE_ROWS = 24  # a multiple of every full height

# Kernels load whole vectors, so every buffer has this many readable bytes after its end.
SLACK = 128


def machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(TRIPLE)
    reloc = "static" if IS_X86 else "default"
    return target.create_target_machine(NAME, FEATURES, opt=3, reloc=reloc, codemodel="jitdefault", jit=True)

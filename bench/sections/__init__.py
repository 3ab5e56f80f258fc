"""The parts of the benchmark. Each takes the options, and yields its tables."""

from bench.sections import (
    augmentation,
    launches,
    loading,
    races,
    ranks,
    real_tables,
    sequences,
    tables,
    techniques,
    whole_runs,
)

SECTIONS = {
    "step": races.step,
    "random": races.random_networks,
    "avx2": races.avx2,
    "predict": races.predict,
    "tuning": races.fine_tuning,
    "eager": races.eager,
    "compiled": races.compiled,
    "fit": whole_runs.fit,
    "train": whole_runs.train,
    "startup": whole_runs.startup,
    "memory": races.memory,
    "drift": whole_runs.drift,
    "threads": races.threads,
    "ranks": ranks.ranks,
    "launches": launches.launches,
    "sequences": sequences.sequences,
    "loading": loading.loading,
    "tables": tables.tables,
    "real-tables": real_tables.real_tables,
    "augment": augmentation.augment,
    "techniques": techniques.techniques,
}

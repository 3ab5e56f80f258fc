"""Counts `op_db`'s float32 entries by how dlcore fares on their sample inputs, on the default device."""

from collections import Counter, defaultdict

from tests.ops.op_db.outcomes import Verdict, outcome
from tests.ops.op_db.samples import DTYPES, entries, entries_for, samples, shared_names

verdicts = defaultdict(set)
for name in shared_names():
    bare = name.removeprefix("Tensor.")
    own = {op.full_name for op in entries_for(name) if bare in (op.name, *(a.name for a in op.aliases))}
    for sample in samples(name) if own else ():
        if (sample.source, sample.dtype) == ("sample", "float32"):
            verdicts[sample.entry].add(outcome(name, sample).verdict)

grades = {
    Verdict.DIFFERS: "silently wrong",
    Verdict.CRASHES: "unclear error",
    Verdict.REFUSES: "partly refused",
    Verdict.AGREES: "wholly right",
}
counts = Counter(
    next((grade for verdict, grade in grades.items() if verdict in verdicts[op.full_name]), "lacking")
    for op in entries()
    if DTYPES["float32"] in op.dtypes
)
for grade in (*grades.values(), "lacking"):
    print(f"{counts[grade]:4} {grade}")

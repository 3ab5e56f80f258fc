"""Groups jobs into stages. Threads share the pieces of a stage, and meet at a barrier at its end.

Jobs that go sample by sample form chains: a thread takes a few samples through all of them while the data
is in its cache, and what only the chain reads never leaves that cache. This is how bias, normalisation,
activation and pooling fuse with a convolution, whose kernel knows nothing of them.
"""

from collections import Counter
from dataclasses import dataclass, field

from dlcore.backends.cpu.lowering.jobs import CACHED_BYTES, PIECE_CYCLES, Job, Ref
from dlcore.backends.memory import ceil_div
from dlcore.ir.graph import Value

_MIN_ROUNDS = 4  # A chain with fewer would leave threads idle.
_MAX_CHAIN, _MAX_MOVED = 64, 16  # Bounds on the search, which would otherwise be quadratic.
_ROUND_BYTES = 2**16  # Small samples go several at a time.


@dataclass
class Stage:
    """Jobs between two barriers. Their `items` are cut into `pieces`, each run `round` items at a time."""

    jobs: list[Job]
    items: int
    round: int
    pieces: int
    is_chain: bool = False


def _pieces(jobs: list[Job], rounds: int) -> int:
    """Returns how many pieces to cut a stage into. It depends on shapes alone, never on the threads."""
    worthwhile = int(sum(job.cycles for job in jobs) / PIECE_CYCLES)
    most = max(1, min(rounds, worthwhile, *(job.max_pieces for job in jobs)))
    # An even split for any usual number of threads.
    return most if most == rounds and (most > 8 or most % 2 == 0) else 1 << (most.bit_length() - 1)


def _single_stage(job: Job) -> Stage:
    pieces = _pieces([job], ceil_div(job.units, job.grain))
    return Stage([job], job.units, job.grain, pieces) if pieces > 1 else Stage([job], 1, 1, 1)


def _sample_bytes(jobs: list[Job]) -> int:
    sizes = [ref.value.spec.nbytes for job in jobs for ref in job.refs if ref.by_sample]
    return max(1, max(sizes, default=0) // jobs[0].samples)


def _min_round(jobs: list[Job]) -> int:
    return max(ceil_div(job.grain * job.samples, job.units) for job in jobs)


def _overflows(chain: list[Job], job: Job) -> bool:
    """Returns whether adding `job` to the chain would make a round's data outgrow the cache."""
    apart = max(_min_round(jobs) * _sample_bytes(jobs) for jobs in (chain, [job]))
    return _min_round([*chain, job]) * _sample_bytes([*chain, job]) > max(CACHED_BYTES, 1.5 * apart)


def _can_chain(job: Job, batch: int) -> bool:
    return job.samples == batch >= _MIN_ROUNDS and job.units >= _MIN_ROUNDS * job.grain


def _batch_size(jobs: list[Job]) -> int:
    """Infers the batch size as that of most of the work, since weights can look like samples too."""
    work: Counter[int] = Counter()
    for job in jobs:
        work[job.samples] += int(job.cycles) if job.samples else 0
    return max(work, key=work.__getitem__, default=0)


@dataclass
class _JobGroup:
    """A list of jobs, with their reads and writes of each value."""

    jobs: list[Job] = field(default_factory=list)
    touched: dict[Value, list[Ref]] = field(default_factory=dict)

    def add(self, job: Job) -> None:
        self.jobs.append(job)
        for ref in job.refs:
            self.touched.setdefault(ref.value, []).append(ref)

    def conflicts(self, job: Job) -> list[tuple[Ref, Ref]]:
        """Returns the data dependencies between this group and `job`, as pairs of accesses."""
        pairs = ((ref, other) for ref in job.refs for other in self.touched.get(ref.value, ()))
        return [(ref, other) for ref, other in pairs if ref.writes or other.writes]


def schedule(jobs: list[Job]) -> list[Stage]:
    stages: list[Stage] = []
    waiting, batch = list(reversed(jobs)), _batch_size(jobs)
    while waiting:
        job = waiting.pop()
        for stage in _grow_chain(job, waiting) if _can_chain(job, batch) else [_single_stage(job)]:
            if stages and stage.items == stages[-1].items == 1:  # No one waits between two serial stages.
                stages[-1].jobs += stage.jobs
            else:
                stages.append(stage)
    return stages


def _grow_chain(head: Job, waiting: list[Job]) -> list[Stage]:
    """Fuses the jobs that can follow `head` sample by sample. Those between move before or after."""
    chain, before, after = _JobGroup(), list[Job](), _JobGroup()
    chain.add(head)
    while waiting and len(chain.jobs) < _MAX_CHAIN:
        job = waiting[-1]
        links, is_blocked = chain.conflicts(job), bool(after.conflicts(job))
        fits = _can_chain(job, head.samples)
        if fits and not is_blocked and all(a.by_sample and b.by_sample for a, b in links):
            if not (links or _rereads(job, chain) or _feeds_chain(job, waiting, chain)) or _overflows(
                chain.jobs, job
            ):
                break
            chain.add(job)
        elif fits or len(before) + len(after.jobs) > _MAX_MOVED:
            break
        elif links or is_blocked:
            after.add(job)
        else:
            before.append(job)
        waiting.pop()
    waiting += reversed(after.jobs)
    stages = [_single_stage(job) for job in before]
    if len(chain.jobs) == 1:
        return [*stages, _single_stage(head)]
    round = max(_min_round(chain.jobs), min(_ROUND_BYTES // _sample_bytes(chain.jobs), head.samples // 8))
    pieces = _pieces(chain.jobs, ceil_div(head.samples, round))
    return [*stages, Stage(chain.jobs, head.samples, round, pieces, is_chain=True)]


def _rereads(job: Job, chain: _JobGroup) -> bool:
    """Returns whether `job` is elementwise and reads only samples that the chain has in the cache."""
    samples = [ref.value for ref in job.refs if ref.by_sample and not ref.writes]
    return job.name.startswith("pointwise.") and bool(samples) and all(x in chain.touched for x in samples)


def _feeds_chain(job: Job, waiting: list[Job], chain: _JobGroup) -> bool:
    """Returns whether a later job needs both `job` and the chain, as a weight gradient needs padding."""
    made = _JobGroup()
    made.add(job)
    for later in reversed(waiting[-6:-1]):
        if made.conflicts(later):
            if chain.conflicts(later):
                return _can_chain(later, job.samples)
            made.add(later)
    return False

"""Joins a plan's small launches into few, which all run one kernel: see `kernels/merged.cu`.

Steps are taken in order, and a launch with a `Task` goes as early as it can: on to the end of the job that
it waits for, or else into the first launch after that one. All other steps keep their order, and go
ahead of the last merged launches if they need nothing from them, so that later tasks can still join those.
"""

import hashlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from dlcore.backends.cuda.kernel import PAGE_ADDRESSES, PART_MARK, Kernel, expanded, load_kernel, make_kernel
from dlcore.backends.cuda.lowering.lines import ONE_BLOCK
from dlcore.backends.cuda.lowering.plan import Instruction, Launch, Plan, Slot, Task
from dlcore.ir.dtypes import INT32

# A stage takes about half as long as a launch, so a chain must not hold up much that could run side by side.
_LONGEST_CHAIN, _MOST_HELD_UP = 16, 4
# A launch that writes more is not moved forward, which would hold that memory for longer. If nothing joins
# it, it runs as its own kernel, which needs fewer registers.
_LARGE_BYTES = 4 << 20
# One that moves more always runs alone: beside this, a launch takes no time.
_HUGE_BYTES = 32 << 20
# A launch that reads more is not put off, while that may still be in the cache.
_MOST_BYTES_WAITING = 8 << 20
_WORDS_IN_AN_ADDRESS = 2


@dataclass(eq=False)
class _Group:
    """Holds one step of the new plan: a launch of several jobs, or a step that cannot merge."""

    position: int
    step: Instruction | None = None
    jobs: list[list["_MergedStage"]] = field(default_factory=list)
    bytes_read: int = 0  # by its jobs, which stay allocated until they run

    @property
    def can_wait(self) -> bool:
        return self.step is None and self.bytes_read <= _MOST_BYTES_WAITING


@dataclass(eq=False)
class _MergedStage:
    step: Instruction
    group: _Group
    job: list["_MergedStage"]


class _Conflict(NamedTuple):
    """Records that an earlier step must go first: one of the two writes `slot`, and the other uses it."""

    earlier: _MergedStage
    slot: Slot


def _latest(conflicts: list[_Conflict]) -> int:
    return max((earlier.group.position for earlier, _ in conflicts), default=-1)


def _task_of(step: Instruction) -> Task | None:
    if isinstance(step, Launch) and sum(slot.nbytes for slot in step.reads | step.writes) <= _HUGE_BYTES:
        return step.task
    return None


def _is_large(step: Instruction) -> bool:
    return sum(slot.nbytes for slot in step.writes) > _LARGE_BYTES


class _Schedule:
    def __init__(self, state: set[Slot]) -> None:
        self.groups: list[_Group] = []
        self._state = state
        self._open: list[int] = []  # the positions of the groups that take jobs
        self._writer: dict[Slot, _MergedStage] = {}
        self._readers: dict[Slot, list[_MergedStage]] = defaultdict(list)

    def add(self, step: Instruction) -> None:
        reads, writes = step.reads, step.writes
        conflicts = [_Conflict(self._writer[slot], slot) for slot in reads | writes if slot in self._writer]
        conflicts += [_Conflict(reader, slot) for slot in writes for reader in self._readers.pop(slot, [])]
        if task := _task_of(step):
            stage = self._place(step, task, conflicts)
        else:
            stage = _MergedStage(step, self._group_alone(step, conflicts), [])
        self._writer |= dict.fromkeys(writes, stage)
        for slot in reads - writes:
            self._readers[slot].append(stage)

    def _group_alone(self, step: Instruction, conflicts: list[_Conflict]) -> _Group:
        position, latest = len(self.groups), _latest(conflicts)
        while position - 1 > latest and self.groups[position - 1].can_wait:
            position -= 1
        passed = self.groups[position:]
        for k, group in enumerate(passed, len(self._open) - len(passed)):
            group.position = self._open[k] = group.position + 1
        self.groups.insert(position, _Group(position, step))
        return self.groups[position]

    def _place(self, step: Instruction, task: Task, conflicts: list[_Conflict]) -> _MergedStage:
        latest = _latest(conflicts)
        earliest = len(self.groups) - 1 if _is_large(step) else 0
        waits = [conflict for conflict in conflicts if conflict.earlier.group.position == latest]
        if waits and latest >= earliest and (job := self._chain_for(task, waits)):
            group = self.groups[latest]
        else:
            group, job = self._open_group(max(latest + 1, earliest)), []
            group.jobs.append(job)
        group.bytes_read += sum(slot.nbytes for slot in step.reads)
        job.append(_MergedStage(step, group, job))
        return job[-1]

    def _open_group(self, earliest: int) -> _Group:
        place = bisect_left(self._open, earliest)
        if place == len(self._open):
            self._open.append(len(self.groups))
            self.groups.append(_Group(len(self.groups)))
        return self.groups[self._open[place]]

    def _chain_for(self, task: Task, waits: list[_Conflict]) -> list[_MergedStage] | None:
        """Returns the jobs that a task waits for, made into one, if a barrier is enough to follow them."""
        for earlier, slot in waits:
            before = _task_of(earlier.step)
            # Nothing follows a change of state, or all the updates would queue behind the step's check.
            if not (before and task.can_follow(before, slot) and self._state.isdisjoint(earlier.step.writes)):
                return None
        group, awaited = waits[0].earlier.group, {id(earlier.job) for earlier, _ in waits}
        first, *others = jobs = [job for job in group.jobs if id(job) in awaited]
        lengths = [len(job) for job in jobs]
        if sum(lengths) >= _LONGEST_CHAIN or sum(lengths) - max(lengths) > _MOST_HELD_UP:
            return None
        group.jobs = [job for job in group.jobs if job is first or id(job) not in awaited]
        for stage in (stage for job in others for stage in job):
            stage.job = first
            first.append(stage)
        return first


@cache
def _part(kernel: Kernel) -> tuple[str, str]:
    """Returns the name and source of a function that runs one block's share of a kernel."""
    lines = [
        f"{p.c_type} {p.name} = ({p.c_type})given.{'number' if p.role == 'scalar' else 'array'}();"
        for p in kernel.parameters
    ]
    if kernel.cooperative:
        lines.append(kernel.body.replace("blockIdx.x", "this_block"))
    else:
        lines += [
            "const Share share = my_share(given.lines(), this_block);",
            "ROLLED for (unsigned turn = share.first; turn < share.stop; turn += share.step) {",
            f"const int i = share.at(turn);\n{kernel.body}\n}}",
        ]
    text = "\n".join(
        [kernel.preamble, "__device__ void run(int this_block, Arguments& given) {", *lines, "}"]
    )
    name = f"{kernel.name}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
    return name, f"{PART_MARK}{expanded('merged.cuh')}namespace {name} {{\n{text}\n}}\n"


def _merged_kernel(kernels: Sequence[Kernel]) -> Kernel:
    names, parts = zip(*map(_part, kernels), strict=True)
    lines = [
        *(f"namespace {name} {{ __device__ void run(int, Arguments&); }}" for name in names),
        "__device__ void run_part(int part, int this_block, Arguments& given) {\nswitch (part) {",
        *(f"case {k}: return {name}::run(this_block, given);" for k, name in enumerate(names)),
        "}\n}\n",
    ]
    bare = load_kernel("merged.cu", "merged")
    return make_kernel(
        "merged", bare.parameters, bare.preamble + "\n".join(lines), bare.body, True, True, parts
    )


def _words(launch: Launch, task: Task, places: dict[Slot, int]) -> Iterator[int]:
    """Returns a stage's arguments, in the order that its part reads them.

    New arrays are added to `places`.
    """
    for argument in launch.arguments:
        yield places.setdefault(argument, len(places)) if isinstance(argument, Slot) else int(argument)
    if not launch.kernel.cooperative:
        lines = task.lines
        yield from (lines.outer, lines.along, lines.inner, lines.splits, lines.across, lines.down)


def _launch_jobs(plan: Plan, jobs: list[list[Launch]], kernels: list[Kernel], merged: Kernel) -> None:
    words: list[int] = []
    blocks: list[tuple[int, int, int]] = []
    places: dict[Slot, int] = {}
    # Long chains start first, so that the launch does not end on one.
    for job in sorted(jobs, key=len, reverse=True):
        first_word = len(words)
        for launch in job:
            assert launch.task
            words += [kernels.index(launch.kernel), *_words(launch, launch.task, places)]
            count = launch.task.lines.grid.blocks
        blocks += [(first_word, len(job), block) for block in range(count)]

    arrays, table = list(places), plan.table(words)
    beyond = arrays[PAGE_ADDRESSES:]
    further = Slot(len(beyond) * _WORDS_IN_AN_ADDRESS, INT32) if beyond else table
    for first in range(0, len(beyond), PAGE_ADDRESSES):
        page = beyond[first : first + PAGE_ADDRESSES]
        noting = load_kernel("merged.cu", "note_addresses")
        plan.launch(noting, ONE_BLOCK, page, first=first, count=len(page), further=further)
    grid, parts = ONE_BLOCK._replace(blocks=len(blocks)), tuple(launch for job in jobs for launch in job)
    arguments = [plan.table(*zip(*blocks, strict=True)), table, further, *arrays]
    plan.steps.append(Launch(merged, grid, [*arguments], parts=parts))


def merge_launches(plan: Plan) -> None:
    schedule = _Schedule(plan.state)
    for step in plan.steps:
        schedule.add(step)
    if len(schedule.groups) == len(plan.steps):
        return
    # The kernel has a part for every task, merged or not, so that it also serves other batch sizes.
    kernels = sorted(plan.task_kernels, key=_part)
    merged, plan.steps = _merged_kernel(kernels), []
    for group in schedule.groups:
        jobs = [[stage.step for stage in job if isinstance(stage.step, Launch)] for job in group.jobs]
        if group.step is not None:
            plan.steps.append(group.step)
        elif sum(map(len, jobs)) == 1 and _is_large(jobs[0][0]):
            plan.steps.append(jobs[0][0])
        else:
            _launch_jobs(plan, jobs, kernels, merged)

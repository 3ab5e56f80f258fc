"""Times everything that users call, at three sizes, beside the fitting peer: `python -m bench.wide`."""

from bench.wide import files, layers, tensors, training
from bench.wide.task import Task

TASKS: dict[str, Task] = {
    f"{task.group}: {task.name}": task
    for module in (tensors, layers, training, files)
    for task in module.TASKS
}

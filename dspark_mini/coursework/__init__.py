"""What the reader writes, and the checks that grade it. ``TASKS`` has every task, by name."""

from dspark_mini.coursework import decoding, drafting, exercises, scheduling
from dspark_mini.coursework.task import TASKS, Task, Verdict

__all__ = ["TASKS", "Task", "Verdict", "decoding", "drafting", "exercises", "scheduling"]

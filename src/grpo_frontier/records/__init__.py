"""What a run leaves behind, and how it is written. The worker and the lab share it."""

from grpo_frontier.records.folder import (
    FORMAT,
    Event,
    EventKind,
    RunFolder,
    RunResult,
    Status,
    append_lines,
    exported_step,
    write_json,
)

__all__ = [
    "FORMAT",
    "Event",
    "EventKind",
    "RunFolder",
    "RunResult",
    "Status",
    "append_lines",
    "exported_step",
    "write_json",
]

"""What a run leaves behind, and how it is written. The worker and the lab share it."""

from grpo_frontier.records.events import Event, EventKind, Status, planned_steps
from grpo_frontier.records.folder import RunFolder, RunResult, checkpoint_state
from grpo_frontier.records.json_files import FORMAT, append_lines, write_json

__all__ = [
    "FORMAT",
    "Event",
    "EventKind",
    "RunFolder",
    "RunResult",
    "Status",
    "append_lines",
    "checkpoint_state",
    "planned_steps",
    "write_json",
]

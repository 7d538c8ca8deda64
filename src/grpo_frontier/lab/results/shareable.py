"""What of a run may leave the output folder unasked: its settings, its metrics and its status.

Whatever a worker wrote in words stays, as any of it can quote a row, a completion or a tool: the
samples, the log, the message of a failure, and the notices.
"""

import os
from dataclasses import replace

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.records import RunResult

SHARE_TEXT = "GRPO_FRONTIER_SHARE_TEXT"
# In the head of a report that holds none of that text. Any other report may hold some.
PAGE_MARK = '<meta name="grpo-frontier-text" content="none">'


def is_text_asked_for() -> bool:
    value = os.environ.get(SHARE_TEXT, "")
    if value.lower() not in ("", "0", "false", "1", "true"):
        raise BadInput(f"{SHARE_TEXT} is {value!r}, and must be 1 or 0.")
    return value.lower() in ("1", "true")


def shareable_result(result: RunResult) -> RunResult:
    return replace(result, message=None, notices=[])


def shareable_sweep(record: SweepRecord) -> SweepRecord:
    return replace(record, trials=[replace(trial, message=None) for trial in record.trials])

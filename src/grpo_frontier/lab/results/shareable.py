"""What of a run may leave the output folder unasked: its settings, its metrics and its status.

Whatever a worker wrote in words stays, as any of it can quote a row, a completion or a tool: the
samples, the log, the message of a failure, and the notices.
"""

from dataclasses import replace

from grpo_frontier.lab.results.sweep import SweepRecord
from grpo_frontier.records import RunResult

# In the head of a report that holds none of that text. Any other report may hold some.
PAGE_MARK = '<meta name="grpo-frontier-text" content="none">'


def shareable_result(result: RunResult) -> RunResult:
    return replace(result, message=None, notices=[])


def shareable_sweep(record: SweepRecord) -> SweepRecord:
    return replace(record, trials=[replace(trial, message=None) for trial in record.trials])

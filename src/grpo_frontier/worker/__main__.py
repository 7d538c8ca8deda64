"""`python -m grpo_frontier.worker spec.json`: run one spec, recording it in the spec's folder."""

import argparse
import os
import sys
from pathlib import Path
from typing import IO

from grpo_frontier.errors import BadInput
from grpo_frontier.records import FORMAT, RunFolder
from grpo_frontier.records.stops import grace_seconds
from grpo_frontier.spec import RunSpec, sizing
from grpo_frontier.worker.runtime.guard import Guard
from grpo_frontier.worker.runtime.interrupter import Interrupter
from grpo_frontier.worker.runtime.machine import keep_out, prepare_libraries
from grpo_frontier.worker.runtime.ranks import Ranks
from grpo_frontier.worker.runtime.watchdog import Watchdog


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m grpo_frontier.worker", description=__doc__)
    parser.add_argument("spec", type=Path, help="a spec.json, in the folder for this run's record")
    path = parser.parse_args().spec
    folder = RunFolder(path.absolute().parent)  # a reward may change the working folder
    try:
        if path.name != folder.spec_file.name:
            raise BadInput(f"{path} must be named spec.json, in a folder of its own.")
        spec = folder.spec_to_load().with_environment()
        if spec.resume is None:
            spec.check_limits()
        ranks = Ranks(folder, spec.train.processes)
        grace_s = grace_seconds(spec)
        watchdog = Watchdog(folder, spec.budget, ranks, grace_s)
        rank = watchdog.fork(_begin(folder, spec) if 0 in ranks.own else None)
    except BadInput as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        sys.exit(folder.cannot_write(error))

    guard = Guard(folder, spec.budget, rank, Interrupter(watchdog.flags), saves=grace_s > 0)
    prepare_libraries()
    if not sizing.zero_stage(spec.offload, spec.train):
        # Saving a model would import it just because it is installed, at a cost of 130 MiB.
        keep_out("deepspeed")
    try:
        guard.interrupter.listen(watchdog.usual_handlers)
        from grpo_frontier.worker.train import train  # torch: slow, and reads the settings above

        train(spec, folder, guard)
    except BaseException as error:
        guard.fail(error)
    guard.end("ok")


def _begin(folder: RunFolder, spec: RunSpec) -> IO[bytes]:
    claim = folder.claim()
    if spec.resume is None and (folder.curves() or (spec.eval.only and folder.evaluations())):
        raise BadInput(
            f"{folder.path} already holds a run. Copy spec.json to a new folder, or set its "
            '"resume" to this one.'
        )
    folder.emit("start", format=FORMAT, pid=os.getpid())
    folder.result_file.unlink(missing_ok=True)  # it describes the run before this resume
    return claim


if __name__ == "__main__":
    main()

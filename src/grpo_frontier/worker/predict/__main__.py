"""`python -m grpo_frontier.worker.predict [GPU]`: a prediction for each spec on standard input.

Each is one line of JSON, and so is each answer. All have the same number of processes.
"""

import gc
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from grpo_frontier.errors import BadInput, first_line
from grpo_frontier.records.stops import die_with_parent
from grpo_frontier.spec import RunSpec
from grpo_frontier.spec.cards import find_card
from grpo_frontier.spec.prediction import CannotPredict, subject_of
from grpo_frontier.worker.runtime.machine import prepare_libraries


def answers(requests: Iterable[str], gpu: str | None) -> Iterator[dict[str, Any]]:
    from grpo_frontier.worker.predict.predictor import Predictor, card_here

    predictor, subject = None, None
    for request in map(json.loads, requests):
        try:
            spec = RunSpec.from_record(request["spec"]).with_environment()
            if predictor is None or subject != subject_of(spec):
                predictor = Predictor(spec, find_card(gpu) if gpu else card_here(spec), not gpu)
                subject = subject_of(spec)
            predict = predictor.outline if request.get("outline") else predictor.predict
            yield {"prediction": asdict(predict(spec))}
        except BadInput as error:
            yield {"bad_input": str(error)}
        except CannotPredict as error:
            yield {"cannot": str(error)}
        except Exception as error:  # a model's own code may do anything with a tensor's values
            traceback.print_exc()
            cause = first_line(error)
            yield {"cannot": f"this run, whose trace failed ({type(error).__name__}: {cause})"}


def main() -> None:
    die_with_parent()
    prepare_libraries()
    warnings.simplefilter("ignore")
    gc.set_threshold(700, 10, 10**6)  # a full collection would walk every block of a trace
    # Whatever a library or a user's reward file prints must stay out of the answers.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        for answer in answers(sys.stdin, sys.argv[1] if sys.argv[1:] else None):
            print(json.dumps(answer), file=output, flush=True)
    os._exit(0)  # tearing torch down takes a second


if __name__ == "__main__":
    main()

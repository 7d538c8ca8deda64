"""`python tracking_server.py STORE PORT`: MLflow's server, started once for each line of stdin.

`mlflow server` imports MLflow twice at every start. This imports it once, forks each server, and
prints its process id.
"""

import os
import sys

import uvicorn

from grpo_frontier.lab.console.garbage import seldom_collected


@seldom_collected()
def serve(store, port):
    import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
    from mlflow.server import constants

    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: store,
        constants.REGISTRY_STORE_URI_ENV_VAR: store,
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: "./mlartifacts",
    }
    from mlflow.server.fastapi_app import app  # it reads those variables

    for _ in sys.stdin:
        if (pid := os.fork()) == 0:
            uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)
            return
        print(pid, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])

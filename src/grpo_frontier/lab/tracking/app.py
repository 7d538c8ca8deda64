"""MLflow's server as `ui` runs it: only the routes that show runs.

pyproject.toml registers it as an `mlflow.app` plugin, for `mlflow server --app-name`. The app that
it wraps is not in MLflow's documented API, so no other file imports it.
"""

import re
from typing import Any

NAME = "grpo-frontier"
# MLflow's server can also run an assistant with a shell, jobs and scorers, and call model providers
# and webhooks. Not all of that has a switch, and each release adds more, so this lists what stays.
SERVED = re.compile(
    r"""/ | /health | /version | /static-files/.+ | /get-artifact | /graphql
    | /(ajax-)?api/\d\.0/mlflow/(
        server-info | artifacts/list | (experiments|runs|metrics)/(?!create)[\w-]+
        | (logged-models|registered-models|model-versions|traces)/search
    )""",
    re.VERBOSE,
)


def create_app() -> Any:
    from mlflow.server.fastapi_app import app
    from starlette.responses import JSONResponse

    refusal = {"error_code": "ENDPOINT_NOT_FOUND", "message": "grpo-frontier ui only shows runs."}

    async def showing_runs(scope: Any, receive: Any, send: Any) -> None:
        # MLflow's start-up hook is not passed on: it removes the assistant's Docker containers and
        # sessions, which here can only be those of another server.
        if scope["type"] != "http":
            return
        if SERVED.fullmatch(scope["path"]):
            await app(scope, receive, send)
        elif scope["path"].endswith("/gateway-proxy"):  # the table of runs would show a refusal
            await JSONResponse({"endpoints": []})(scope, receive, send)
        else:
            await JSONResponse(refusal, 404)(scope, receive, send)

    return showing_runs

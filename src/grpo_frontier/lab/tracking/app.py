"""MLflow's server as `ui` runs it: only what shows runs, and keep_view.js ahead of its page.

pyproject.toml registers it as an `mlflow.app` plugin, for `mlflow server --app-name`.
"""

import re
from pathlib import Path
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
_NO_ASSISTANT = "<style>[data-assistant-ui] { display: none !important }</style>"


def create_app() -> Any:
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app
    from starlette.responses import JSONResponse

    index = Path(pages.static_folder or "", "index.html").read_text(encoding="utf-8")
    script = Path(__file__).with_name("keep_view.js").read_text(encoding="utf-8")
    page = index.replace("<script", f"{_NO_ASSISTANT}<script>{script}</script><script", 1)
    pages.view_functions["serve"] = lambda: page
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

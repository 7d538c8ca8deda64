"""MLflow's server as `ui` runs it: the same app, with keep_view.js ahead of its page's script.

pyproject.toml registers it as an `mlflow.app` plugin, for `mlflow server --app-name`.
"""

from pathlib import Path
from typing import Any

NAME = "grpo-frontier"


def create_app() -> Any:
    from mlflow.server import app as pages
    from mlflow.server.fastapi_app import app

    index = Path(pages.static_folder or "", "index.html").read_text(encoding="utf-8")
    script = Path(__file__).with_name("keep_view.js").read_text(encoding="utf-8")
    page = index.replace("<script", f"<script>{script}</script><script", 1)
    pages.view_functions["serve"] = lambda: page
    return app

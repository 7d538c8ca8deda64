"""`grpo-frontier ui`: a light MLflow UI on this machine only."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from grpo_frontier.errors import BadInput, brief
from grpo_frontier.lab.console import terminal
from grpo_frontier.lab.console.interrupt import Interrupt
from grpo_frontier.lab.tracking import app, views
from grpo_frontier.lab.tracking.store import Store, is_server, open_store, tracking_uri
from grpo_frontier.lab.tracking.sync import sync
from grpo_frontier.lab.tracking.views import SweepPages

_HOST = "127.0.0.1"
_PORTS = range(5000, 5050)


def serve(output_dir: Path, port: int | None) -> int:
    uri = tracking_uri(output_dir)
    if "MLFLOW_TRACKING_URI" not in os.environ and not (output_dir / "mlflow.db").exists():
        raise BadInput(
            f"There is no mlflow.db in {output_dir}. Make a run first, name another folder with "
            "--output-dir, or rebuild it from run folders with grpo-frontier sync."
        )
    port = None if is_server(uri) else _free_port(port)
    try:
        store = open_store(output_dir)
    except Exception as error:  # whatever MLflow, its database or the network raise
        raise BadInput(f"Cannot open MLflow at {uri}: {brief(error)}") from None
    if store.lost:
        sync([], output_dir)
    page, sweep = _pages(store)
    if port is None:
        _offer("The runs are on the tracking server:", uri.rstrip("/"), page, sweep)
        return 0

    with Interrupt() as signals, tempfile.TemporaryFile("w+") as log:
        server = _start(uri, port, log)
        try:
            announced = False
            while server.poll() is None and not signals.count:
                if not announced and _answers(port):
                    announced = True
                    _offer("Open", f"http://{_HOST}:{port}", page, sweep)
                    terminal.say("MLflow's assistant is off here, so close its panel if it opens.")
                    terminal.say("Ctrl-C stops it.")
                time.sleep(0.2)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(server.pid, signal.SIGKILL)  # with the web server that it started
            server.wait()
        if signals.count:
            return 0
        log.seek(0)
        terminal.complain(f"The MLflow UI stopped: {log.read().strip()[-500:]}")
        return 1


def _pages(store: Store) -> tuple[str, SweepPages | None]:
    try:
        return views.save(store)
    except Exception:  # a store that may only be read, say; the plain page still shows the runs
        return views.runs_page(store), None


def _offer(words: str, root: str, table: str, sweep: SweepPages | None) -> None:
    _link(words, root, table)
    if sweep:
        terminal.say(f"The latest sweep is {sweep.name}. Earlier ones are under Views.")
        _link("  charts:", root, sweep.charts)
        if sweep.report:
            _link("  report:", root, sweep.report)
    terminal.say('To keep the columns and charts after a reload, press "Override saved view".')


def _link(words: str, root: str, page: str) -> None:
    """Only the root can hold a credential. Masking the page would take its view's key for one."""
    terminal.console.print(f"{words} {terminal.clean(root)}{page}", soft_wrap=True)


def _free_port(wanted: int | None) -> int:
    if wanted is not None and not 0 < wanted < 2**16:
        raise BadInput(f"--port {wanted} must be between 1 and 65535.")
    for port in _PORTS if wanted is None else [wanted]:
        with suppress(OSError), socket.create_server((_HOST, port)):
            return port
    raise BadInput(f"Port {wanted or _PORTS[0]} is in use or reserved. Choose another with --port.")


def _start(uri: str, port: int, log: IO[str]) -> "subprocess.Popen[bytes]":
    options = ["--host", _HOST, "--port", str(port), "--app-name", app.NAME]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": uri,  # not on the command line, where others could read it
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # with one worker, 0.5 GiB and not 3.4
        "MLFLOW_ENABLE_AI_GATEWAY": "false",  # or the page offers it, though app.py refuses it
        "MLFLOW_LOGGING_LEVEL": "WARNING",
    }
    command = [sys.executable, "-m", "mlflow", "server", "--workers", "1", *options]
    return subprocess.Popen(command, env=environment, stdout=log, stderr=log, process_group=0)


def _answers(port: int) -> bool:
    with suppress(OSError), socket.create_connection((_HOST, port), timeout=1):
        return True
    return False

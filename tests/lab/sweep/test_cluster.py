"""Beyond one process: submitit in its local mode, a tracking server and PostgreSQL."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import sqlalchemy

from grpo_frontier.records import RunResult
from tests.lab.harness import TINY, contents, finished, free_port, wait_for
from tests.processes import is_gone

SUBMITIT = ("-m", "hydra/launcher=submitit_local", "hydra.sweeper.parallel=2")
PASSWORD = "correct-horse"


@pytest.mark.extended
def test_submitit_runs_a_sweep_and_reports_a_killed_worker(bare_lab):
    done = bare_lab.run(*SUBMITIT, "train.steps=2", "seed=0,1", SCRIPTED_FAULTS='{"1": "kill"}')
    assert done.code == 0
    assert [trial.status for trial in bare_lab.sweep().trials] == ["ok", "crashed"]
    assert all(list(folder.path.glob(".submitit/*/*log.out")) for folder in bare_lab.folders())
    assert {path.name for path in bare_lab.path.iterdir()} == {"outputs", "starts.jsonl"}


@pytest.mark.slow
def test_a_sweep_goes_on_past_a_killed_job(lab):
    sweep = (*SUBMITIT, "hydra.sweeper.parallel=1", "train.steps=2", "seed=0,1")
    child = lab.spawn(*sweep, SCRIPTED_HANG_AT="1")
    wait_for(lab.steps_recorded, "the first job")
    psutil.Process(lab.starts()[0]["pid"]).parent().kill()
    assert finished(child).code == 0
    assert [trial.status for trial in lab.sweep().trials] == ["interrupted", "ok"]


@pytest.mark.slow
def test_jobs_end_when_their_sweep_is_killed(lab):
    child = lab.spawn(*SUBMITIT, "train.steps=2", "seed=0", SCRIPTED_HANG_AT="1")
    wait_for(lab.steps_recorded, "the job")
    child.kill()
    wait_for(lambda: is_gone(lab.starts()[0]["pid"]), "the worker to end")
    assert RunResult.read(lab.folders()[0].path).status == "interrupted"


def run_with_a_warning(lab, sweep, **variables):
    """A job of five minutes takes submitit's warning signal for its time limit, whenever sent."""

    def warn():
        wait_for(lab.steps_recorded, "the job")
        psutil.Process(lab.starts()[0]["pid"]).parent().send_signal(signal.SIGUSR2)

    with ThreadPoolExecutor(1) as pool:
        warning = pool.submit(warn)
        done = lab.run(*sweep, "hydra.launcher.timeout_min=5", SCRIPTED_HANG_AT="1", **variables)
        warning.result()
    return done


def steps(lab):
    return [e.step for folder in lab.folders() for e in folder.read_events()[0] if e.kind == "step"]


@pytest.mark.parametrize("requeues", [0, 1], ids=["as on Slurm", "requeued"])
@pytest.mark.extended
def test_a_job_at_its_time_limit_saves_and_the_run_goes_on(bare_lab, requeues):
    sweep = (*SUBMITIT, "train.steps=3", f"+hydra.launcher.max_num_timeout={requeues}")
    done = run_with_a_warning(bare_lab, sweep, SCRIPTED_SAVE_S="1.5")
    assert (done.code, done.err) == (0, "")
    (folder,), (trial,) = bare_lab.folders(), bare_lab.sweep().trials
    assert (trial.status, RunResult.read(folder.path).status) == ("ok", "ok")
    assert steps(bare_lab) == [1, 2, 3]
    assert len(list(folder.path.glob(".submitit/*/*log.out"))) == 2 - requeues


@pytest.mark.extended
def test_a_job_that_saves_nothing_new_in_its_time_is_not_sent_again(bare_lab):
    settings = ("train.steps=2", "train.checkpoint_on_stop=false")
    run_with_a_warning(bare_lab, (*SUBMITIT, *settings, "+hydra.launcher.max_num_timeout=0"))
    (trial,) = bare_lab.sweep().trials
    assert (trial.status, "hydra.launcher.timeout_min" in trial.message) == ("timeout", True)
    # Unlike budget.minutes, it says nothing about the setting.
    assert (bare_lab.run("-m", *settings).code, len(bare_lab.starts())) == (0, 2)


@pytest.mark.slow
def test_ctrl_c_lets_a_job_save_and_the_same_command_resumes_it(bare_lab):
    sweep = (*SUBMITIT, "train.steps=3")
    child = bare_lab.spawn(*sweep, SCRIPTED_HANG_AT="1", SCRIPTED_SAVE_S="2")
    wait_for(bare_lab.steps_recorded, "the job")
    os.killpg(child.pid, signal.SIGINT)
    assert (finished(child).code, bare_lab.folders()[0].last_checkpoint()) == (130, 1)
    assert (bare_lab.run(*sweep).code, steps(bare_lab)) == (0, [1, 2, 3])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"], "tasks_per_node=2"),
        (["hydra/launcher=submitit_slurm", "hydra.launcher.nodes=2"], "nodes=2"),
        (["hydra/launcher=submitit_slurm"], "srun is not on PATH"),
    ],
)
def test_a_launcher_that_cannot_work_is_refused_before_any_trial(bare_lab, words, cause):
    done = bare_lab.run("-m", "seed=0,1", *words, PATH=str(bare_lab.path))
    assert (done.code, cause in done.err, bare_lab.outputs.exists()) == (2, True, False)


def test_a_sweep_stops_at_the_first_job_that_slurm_rejects(bare_lab):
    for name in ("srun", "sbatch"):
        (bare_lab.path / name).write_text("#!/bin/sh\necho 'invalid partition: gpus' >&2; exit 1")
        (bare_lab.path / name).chmod(0o755)
    done = bare_lab.run("-m", "seed=0,1", "hydra/launcher=submitit_slurm", PATH=str(bare_lab.path))
    assert (done.code, "invalid partition: gpus" in done.err) == (2, True)
    assert [trial.status for trial in bare_lab.sweep().trials] == ["crashed"]


@pytest.fixture
def postgres_server():
    on_path = shutil.which("initdb")
    initdb = (
        Path(on_path)
        if on_path
        else max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    )
    if initdb is None:
        pytest.skip("PostgreSQL's server is not installed")
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None  # it refuses to be root
    with tempfile.TemporaryDirectory() as scratch:
        os.chown(scratch, -1 if user is None else user, -1)
        Path(scratch, "password").write_text(PASSWORD)
        port = free_port()

        def pg(program, *words):
            command = [initdb.parent / program, "-D", f"{scratch}/data", *words]
            subprocess.run(command, check=True, user=user, cwd=scratch, stdout=subprocess.DEVNULL)

        pg("initdb", "-U", "lab", "-A", "password", "-E", "UTF8", f"--pwfile={scratch}/password")
        options = ("-w", "-l", f"{scratch}/log", "-o", f"-h 127.0.0.1 -p {port} -k {scratch}")
        server = SimpleNamespace(
            url=f"postgresql+psycopg://lab:{PASSWORD}@127.0.0.1:{port}/postgres",
            start=lambda: pg("pg_ctl", *options, "start"),
            stop=lambda: pg("pg_ctl", "-m", "immediate", "stop"),
        )
        server.start()
        yield server
        server.stop()


@pytest.fixture
def postgres(postgres_server):
    return postgres_server.url


@pytest.mark.slow
def test_a_search_survives_connections_that_are_dropped_at_any_moment(bare_lab, postgres):
    engine = sqlalchemy.create_engine(postgres, isolation_level="AUTOCOMMIT")
    drop = sqlalchemy.text(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE usename = 'lab' AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    child = bare_lab.spawn(
        *("-m", "train.steps=4", "train.lr=interval(0,1e-3)", "hydra.sweeper.sampler=tpe"),
        *("hydra.sweeper.n_trials=8", "hydra.sweeper.maximize=[reward/eval_after]"),
        f"hydra.sweeper.storage={postgres}",
    )
    wait_for(bare_lab.starts, "the first run")
    dropped = 0
    with engine.connect() as connection:
        while child.poll() is None:
            dropped += len(connection.execute(drop).all())
            time.sleep(0.1)
    done = finished(child)
    assert (done.code, done.err, dropped > 5) == (0, "", True)
    assert len(bare_lab.starts()) == len(bare_lab.sweep().trials) == 8
    assert {trial.status for trial in bare_lab.sweep().trials} <= {"ok", "pruned"}


@pytest.mark.slow
@pytest.mark.parametrize("comes_back", [True, False], ids=["back", "ctrl-c"])
def test_runs_go_on_while_the_database_is_down(bare_lab, postgres_server, comes_back):
    sweep = ("-m", "train.steps=2", "seed=0,1,2", "hydra.sweeper.parallel=2")
    child = bare_lab.spawn(
        *sweep, f"hydra.sweeper.storage={postgres_server.url}", SCRIPTED_HANG_AT="1,2"
    )
    wait_for(lambda: bare_lab.steps_recorded() == 2, "two runs")
    postgres_server.stop()
    try:
        (bare_lab.path / "go-on").touch()
        assert any("The runs go on" in line for line in child.stdout)
        wait_for(lambda: bare_lab.steps_recorded() == 4, "both runs to end")
        if not comes_back:
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
    finally:
        postgres_server.start()
    if comes_back:
        assert finished(child).code == 0
        assert [trial.status for trial in bare_lab.sweep().trials] == ["ok"] * 3
        assert len(bare_lab.starts()) == 3


@pytest.mark.slow
def test_machines_with_their_own_disks_share_a_study_in_postgres(
    make_lab, postgres, tracking_server
):
    labs = [make_lab(store=False) for _ in range(3)]
    sweep = (
        *("-m", "train.steps=2", "train.micro_batch_tokens=range(64,1024,64)"),
        *("hydra.sweeper.sampler=tpe", "hydra.sweeper.n_trials=12"),
        *(
            "hydra.sweeper.minimize=[memory/peak_mib,time/step_s]",
            f"hydra.sweeper.storage={postgres}",
        ),
    )
    variables = {"MLFLOW_TRACKING_URI": tracking_server.uri, "SCRIPTED_STEP_S": "1"}
    outcomes = [finished(child) for child in [lab.spawn(*sweep, **variables) for lab in labs]]
    assert [(done.code, done.err) for done in outcomes] == [(0, "")] * 3
    hashes = [start["hash"] for lab in labs for start in lab.starts()]
    assert len(hashes) == len(set(hashes)) == 12
    assert all(lab.starts() and len(lab.sweep().trials) == 12 for lab in labs)
    runs = labs[0].mlflow_runs(tracking_server.uri)
    parents = Counter(run.data.tags.get("mlflow.parentRunId") for run in runs)
    assert sorted(parents.values()) == [1, 12]
    assert not any(PASSWORD in done.out for done in outcomes)


@pytest.mark.slow
def test_real_runs_go_through_submitit_with_postgres_and_a_tracking_server(
    real_lab, postgres, tracking_server
):
    sweep = (*SUBMITIT, *TINY, "head=fused,full", f"hydra.sweeper.storage={postgres}")
    done = finished(real_lab.spawn(*sweep, MLFLOW_TRACKING_URI=tracking_server.uri))
    assert (done.code, done.err) == (0, "")
    assert [trial.value > 0 for trial in real_lab.study(postgres).trials] == [True, True]
    assert [run.info.status for run in real_lab.mlflow_runs(tracking_server.uri)] == [
        "FINISHED"
    ] * 3
    leaks = [file for file, data in contents(real_lab.outputs).items() if PASSWORD.encode() in data]
    assert leaks == []

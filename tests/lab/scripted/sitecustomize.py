"""A worker whose metrics are a known function of its spec, and that starts in 0.1 s and not 6.

With this folder on PYTHONPATH, it takes the place of `python -m grpo_frontier.worker`. Searches
need hundreds of runs and a known right answer; everything on the lab's side stays real.

Variables that steer it:
  SCRIPTED_STARTS    a file that gets a line for each worker started
  SCRIPTED_HANG_AT   the worker that makes this the number of lines waits after its first step,
                     until a file named go-on appears in the working folder; or several, as 1,2
  SCRIPTED_HANG_STEP the step to wait after instead
  SCRIPTED_STEP_S    seconds to sleep in each step
  SCRIPTED_SAVE_S    seconds that the checkpoint of a stop takes
  SCRIPTED_LATE      a learning rate that earns nothing until the last step, and then the most
  SCRIPTED_METRICS   more metrics to log at each step; the real worker has about 50
  SCRIPTED_STATE_AT_LOAD  MiB of optimizer state allocated at load, as the plain engine does
  SCRIPTED_LONG      if set, the KV cache takes 1 MiB for each of its tokens
  SCRIPTED_LARGEST   the tokens of the largest micro-batch, to report
  SCRIPTED_GPU       a GPU's name, to run on unlike hardware
  SCRIPTED_ATTENTION JSON: {"<seed>": the kernels that its update takes}
  SCRIPTED_FAULTS    JSON: {"<seed>": "exit" | "kill" | "orphan" | "refuse" | "deaf" | "raise"}
  SCRIPTED_PREVIEW   "exit" or "kill": how the process behind `preview` or `predict` dies
  SCRIPTED_PREDICTED a factor by which predictions are wrong
  SCRIPTED_CANNOT    a part that the predictor cannot model
  SCRIPTED_NOISE     JSON: {"<micro_batch_tokens>": seconds by which sampling happens to be slower}
"""

import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def parts_of_peaks(spec, stepped):
    from grpo_frontier.spec import sizing

    is_away = spec.offload.moments_to_disk or (
        spec.offload.moments_to_host and os.environ.get("SCRIPTED_GPU")
    )
    moments = 1000 if stepped and not is_away else 0
    early = int(os.environ.get("SCRIPTED_STATE_AT_LOAD", 0))
    sequences = spec.rollout.max_sequences or spec.train.prompts * spec.train.group_size
    per_token = 0.25 if spec.train.activation_checkpointing else 1
    activations = per_token * spec.train.micro_batch_tokens
    head = {"full": 400, "chunked": 300}.get(spec.head.name, (spec.head.chunk_tokens or 256) / 4)
    state = "optimizer state"
    usual = {
        "load": {state: 0 if is_away else early},
        "rollout": {state: moments, "KV cache": 5 * sequences},
        "update": {"gradients": 500, state: moments, "activations": activations, "head": head},
        "optimizer": {"gradients": 500, state: 20 if is_away else 1000},
    }
    lossy = 0.3 if spec.optimizer.in_backward else 0.6 if spec.lora.rank else 1
    held = {"weights": 500, "runtime": 400}
    if os.environ.get("SCRIPTED_LONG"):
        cached = sizing.cache_tokens(spec.train, spec.rollout, spec.task.max_prompt_tokens)
        usual["rollout"]["KV cache"] = cached / (4 if spec.rollout.cache_dtype == "float8" else 1)
    return {
        phase: {part: lossy * mib for part, mib in (held | own).items()}
        for phase, own in usual.items()
    }


def peaks(spec, stepped):
    return {phase: sum(own.values()) for phase, own in parts_of_peaks(spec, stepped).items()}


def prediction(spec):
    """Right, unless SCRIPTED_PREDICTED scales it."""
    scale, gpu = float(os.environ.get("SCRIPTED_PREDICTED", 1)), os.environ.get("SCRIPTED_GPU")
    parts = {
        phase: {part: scale * mib for part, mib in own.items()}
        for phase, own in parts_of_peaks(spec, stepped=True).items()
    }
    by_phase = {phase: sum(own.values()) for phase, own in parts.items()}
    top = max(by_phase, key=by_phase.get)
    summary = {f"memory/{phase}_peak_mib": mib for phase, mib in by_phase.items()}
    budgets = {"peak": spec.budget.device_gib, "host_peak": spec.budget.host_gib}
    summary |= {f"memory/{name}_mib": by_phase[top] for name in budgets}
    limits = {f"memory/{name}_mib": 1024 * gib for name, gib in budgets.items() if gib}
    return {
        "summary": summary
        | {"time/step_s": step_seconds(spec)}
        | {"update/largest_micro_batch": spec.train.micro_batch_tokens},
        "phase": top,
        "parts_by_phase": parts,
        "host_by_phase": by_phase,
        "gpu": gpu or None,
        "limits": limits or {"memory/peak_mib": 2**20},
        "over": [name for name, most in limits.items() if summary[name] > most],
        "effective": {"task.longest_prompt": spec.task.max_prompt_tokens, "model.dtype": "float32"}
        | {"model.context": 8192, "model.parameters": 500 * 2**18},
    }


def step_seconds(spec):
    recompute = 1.3 if spec.train.activation_checkpointing else 1
    passes = 400 / min(spec.train.micro_batch_tokens or 768, 768)
    extras = [spec.offload.moments_to_disk, spec.rollout.max_sequences, spec.head.chunk_tokens]
    graphs = bool(os.environ.get("SCRIPTED_GPU")) and spec.cuda_graph.name != "none"
    return 4 * recompute + passes + 0.5 * (sum(map(bool, extras)) - graphs)


def reward(spec, step):
    """Best at a learning rate of 1e-4."""
    if spec.train.lr == float(os.environ.get("SCRIPTED_LATE", "nan")):
        return 2.0 * (step == spec.train.steps)
    quality = math.exp(-((math.log10(spec.train.lr or 1e-12) + 4) ** 2))
    return quality * step / spec.train.steps + 0.01 * spec.seed


def work(folder):
    spec, parent = folder.read_spec(), int(os.environ["GRPO_FRONTIER_PARENT"])
    fault = json.loads(os.environ.get("SCRIPTED_FAULTS", "{}")).get(str(spec.seed))
    hangs = False
    if starts := os.environ.get("SCRIPTED_STARTS"):
        line = {"pid": os.getpid(), "folder": str(folder.path), "hash": spec.hash()}
        line["gpus"] = os.environ.get("CUDA_VISIBLE_DEVICES")
        line["threads"] = os.environ.get("OMP_NUM_THREADS")
        with open(starts, "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(json.dumps(line) + "\n")
            file.flush()
            number = Path(starts).read_text().count("\n")
        hangs = str(number) in os.environ.get("SCRIPTED_HANG_AT", "").split(",")
    stopped = []
    signal.signal(signal.SIGTERM, lambda *_: fault == "deaf" or stopped.append(True))
    print("started with", os.environ.get("HF_TOKEN"), flush=True)

    folder.emit("start", format=1, pid=os.getpid())
    if fault == "refuse":
        return {"status": "crashed", "bad_input": True, "message": "The checkpoint is damaged."}
    gpu = os.environ.get("SCRIPTED_GPU")
    device = "cuda" if gpu else "cpu"
    folder.emit("setup", hardware={"device": device, "gpu": gpu}, effective={"device": device})
    if attention := json.loads(os.environ.get("SCRIPTED_ATTENTION", "{}")).get(str(spec.seed)):
        folder.emit("setup", effective={"update.attention": attention})
    budget = 1024 * (spec.budget.host_gib or spec.budget.device_gib or math.inf)
    done = 0
    if spec.resume:
        done = folder.last_checkpoint() or 0
        folder.emit("resume", done)
    for step in range(done + 1, spec.train.steps + 1):
        for phase, peak in peaks(spec, step > 1).items():
            folder.emit("phase", phase=phase)
            names = ("memory/peak_mib", "memory/host_peak_mib", f"memory/{phase}_peak_mib")
            folder.emit("peaks", metrics=dict.fromkeys(names, min(peak, budget)))
            if peak > budget:
                return {"status": "oom", "phase": phase, "message": "Over budget."}
        metrics = {"reward/mean": reward(spec, step), "time/step_s": step_seconds(spec)}
        noise = json.loads(os.environ.get("SCRIPTED_NOISE", "{}"))
        metrics["time/rollout_s"] = 1 + noise.get(str(spec.train.micro_batch_tokens), 0)
        metrics["time/step_s"] += metrics["time/rollout_s"] - 1
        metrics |= {f"more/{n}": step for n in range(int(os.environ.get("SCRIPTED_METRICS", 0)))}
        folder.emit("step", step, metrics)
        if spec.eval.every and step % spec.eval.every == 0:
            folder.emit("eval", step, {"eval/reward": reward(spec, step)})
        if spec.train.checkpoint_every:
            save_checkpoint(folder, step)
        if fault == "raise":
            save_checkpoint(folder, step)
            return {"status": "crashed", "message": "A reward raised."}
        die(fault)
        waits = hangs and step == int(os.environ.get("SCRIPTED_HANG_STEP", 1))
        until = time.monotonic() + (600 if waits else float(os.environ.get("SCRIPTED_STEP_S", 0)))
        while time.monotonic() < until and not (waits and Path("go-on").exists()):
            if stopped or os.getppid() != parent:
                if grace_seconds(spec) and not spec.train.checkpoint_every:
                    time.sleep(float(os.environ.get("SCRIPTED_SAVE_S", 0)))
                    save_checkpoint(folder, step)
                return {"status": "interrupted"}
            time.sleep(0.01)
    summary = {"reward/eval_after": reward(spec, spec.train.steps)}
    rewards = [reward(spec, step + 1) for step in range(spec.train.steps)]
    summary["reward/area"] = sum(rewards) / len(rewards)
    summary["gradient/error"] = 4 / spec.head.k if spec.head.name == "sparse" else 0
    if largest := os.environ.get("SCRIPTED_LARGEST"):
        summary["update/largest_micro_batch"] = int(largest)
    if spec.entropy.name != "none":
        exact = spec.entropy.estimator == "exact"
        summary["entropy/error_mean"] = 0 if exact else 1 / spec.entropy.k
    folder.emit("summary", metrics=summary)
    return {"status": "ok"}


def save_checkpoint(folder, step):
    (folder.checkpoints_dir / f"step-{step}").mkdir(parents=True, exist_ok=True)
    folder.emit("checkpoint", step)


def die(fault):
    if fault == "orphan":
        rank = subprocess.Popen(["sleep", "600"])
        print("rank", rank.pid, flush=True)
    if fault in ("kill", "orphan"):
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "exit":
        print("Segmentation fault, nearly", flush=True)
        os._exit(7)


if sys.orig_argv[1:3] == ["-m", "grpo_frontier.worker.preview"]:
    die(os.environ.get("SCRIPTED_PREVIEW"))

if sys.orig_argv[1:3] == ["-m", "grpo_frontier.worker.predict"]:
    from grpo_frontier.spec import RunSpec

    for request in sys.stdin:
        die(os.environ.get("SCRIPTED_PREVIEW"))
        answer = {"prediction": prediction(RunSpec.from_record(json.loads(request)["spec"]))}
        part = os.environ.get("SCRIPTED_CANNOT")
        print(json.dumps({"cannot": part} if part else answer), flush=True)
    os._exit(0)

if sys.orig_argv[1:3] == ["-m", "grpo_frontier.worker"]:
    from grpo_frontier.records import RunFolder
    from grpo_frontier.records.stops import grace_seconds

    run_folder = RunFolder(Path(sys.orig_argv[3]).parent)
    with run_folder.claim():
        run_folder.record_end(**work(run_folder))
    os._exit(run_folder.conclude().status != "ok")

"""Time, working memory and error of each loss head, forward and backward, beside its peers.

    python benchmarks/head.py [--only floor,fused,trl] [--rounds 3]

Every measurement is a fresh process, and rounds are interleaved so that drift hits all alike.
Working memory is the peak less the inputs and their gradients.
"""

import argparse
import gc
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.harness import measure, print_table, report
from grpo_frontier.ops import head_loss
from grpo_frontier.worker.measure import meters
from grpo_frontier.worker.runtime import machine

SEQUENCE = 128  # Liger wants sequences, and gives each one advantage


@dataclass(frozen=True)
class Inputs:
    hidden: Tensor
    weight: Tensor
    targets: Tensor
    advantages: Tensor  # per token

    def loss(self, logp: Tensor, entropy: Any, rows: Any) -> Tensor:
        ratio, advantages = (logp - logp.detach()).exp(), self.advantages[rows]
        clipped = ratio.clamp(0.8, 1.2) * advantages
        return -torch.minimum(ratio * advantages, clipped) / len(self.targets)


def floor(x: Inputs) -> Callable[[], object]:
    """The three products of any exact head, at full size, into memory that is already mapped."""
    hidden, weight = x.hidden.detach(), x.weight.detach()
    logits = hidden.new_zeros(len(hidden), len(weight))
    d_hidden, d_weight = torch.zeros_like(hidden), torch.zeros_like(weight)
    return lambda: (
        torch.mm(hidden, weight.T, out=logits),
        torch.mm(logits, weight, out=d_hidden),
        torch.mm(logits.T, hidden, out=d_weight),
    )


def ours(x: Inputs, **options: Any) -> Callable[[], object]:
    def run() -> object:
        loss, stats = head_loss(x.hidden, x.weight, x.targets, x.loss, **options)
        loss.backward()
        return stats

    return run


def half_zero(x: Inputs) -> Callable[[], object]:
    x.advantages[torch.randperm(len(x.targets))[::2]] = 0
    return ours(x)


def trl(x: Inputs) -> Callable[[], object]:
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as tile

    def run() -> None:
        arguments = (x.hidden, x.weight, None, x.targets, 1.0, tile, None, 1.0, ("entropy",))
        logp = ChunkedLogProbFunction.apply(*arguments)[0]
        x.loss(logp, None, slice(None)).sum().backward()

    return run


def liger(x: Inputs) -> Callable[[], object]:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    loss = LigerFusedLinearGRPOLoss(beta=0.0, compiled=x.hidden.is_cuda, use_ref_model=False)
    targets = x.targets.view(-1, SEQUENCE)
    rest = (x.weight, targets, torch.ones_like(targets), x.advantages[::SEQUENCE])
    return lambda: loss(x.hidden.unflatten(0, targets.shape), *rest)[0].backward()


CASES: dict[str, Callable[[Inputs], Callable[[], object]]] = {
    "floor": floor,
    "fused": ours,
    "fused-small-chunk": partial(ours, chunk_tokens=48),
    "fused-half-zero": half_zero,
    "fused-topk": partial(ours, entropy="topk"),
    "fused-topk_tail": partial(ours, entropy="topk_tail"),
    "fused-no-entropy": partial(ours, entropy="none"),
    "sparse": partial(ours, head="sparse"),
    "chunked": partial(ours, head="chunked", chunk_tokens=1024),
    "chunked-topk": partial(ours, head="chunked", chunk_tokens=1024, entropy="topk"),
    "full": partial(ours, head="full"),
    "trl": trl,
    "liger": liger,
}


def make_inputs(job: dict[str, Any], tokens: int, vocab: int) -> Inputs:
    torch.manual_seed(0)
    like = {"device": job["device"], "dtype": getattr(torch, job["dtype"])}
    spread = 3 / job["hidden"] ** 0.5  # logits with a standard deviation of 3
    return Inputs(
        torch.randn(tokens, job["hidden"], **like).requires_grad_(),
        torch.randn(vocab, job["hidden"], **like).mul_(spread).requires_grad_(),
        torch.randint(vocab, (tokens,), device=job["device"]),
        torch.randn(tokens // SEQUENCE, device=job["device"]).repeat_interleave(SEQUENCE),
    )


def time_case(job: dict[str, Any]) -> None:
    device, case = torch.device(job["device"]), CASES[job["case"]]
    cuda = device.type == "cuda"
    x = make_inputs(job, job["tokens"], job["vocab"])
    try:
        # A GPU compiles for the real shape; a CPU only has to load its libraries.
        case(x if cuda else make_inputs(job, SEQUENCE, 2048))()
    except ImportError as error:
        return report(problem=f"missing: {error.name}")
    run, seconds = case(x), []
    x.hidden.grad = x.weight.grad = None
    gc.collect()  # the warm-up's garbage would otherwise be freed, and credited, mid-run
    meters.release_memory(device)
    meters.reset_peaks(device)
    before = torch.cuda.memory_allocated() / machine.MIB if cuda else machine.resident_mib()
    for _ in range(10 if cuda else 1):
        x.hidden.grad = x.weight.grad = None
        start = meters.clock(device)
        run()
        seconds.append(meters.clock(device) - start)
    peak = torch.cuda.max_memory_allocated() / machine.MIB if cuda else machine.resident_peak_mib()
    gradients = (x.hidden.nbytes + x.weight.nbytes) / machine.MIB
    return report(seconds=statistics.median(seconds), mib=peak - before - gradients)


def fused_error(job: dict[str, Any]) -> None:
    x = make_inputs(job, job["tokens"], job["vocab"])
    stats: Any = ours(x)()
    hidden, weight = (t.detach().double().requires_grad_() for t in (x.hidden, x.weight))
    logp_error = entropy_error = 0.0
    for rows in torch.arange(len(hidden), device=hidden.device).split(512):
        logp = (hidden[rows] @ weight.T).log_softmax(1)
        picked = logp.gather(1, x.targets[rows, None])[:, 0]
        x.loss(picked, None, rows).sum().backward()
        with torch.no_grad():
            entropy = -(logp.exp() * logp).sum(1)
            logp_error = max(logp_error, float((stats.logp[rows] - picked).abs().max()))
            entropy_error = max(entropy_error, float((stats.entropy[rows] - entropy).abs().max()))
    relative = [
        float((got.grad - exact.grad).norm() / exact.grad.norm())
        for got, exact in ((x.hidden, hidden), (x.weight, weight))
    ]
    report(logp=logp_error, entropy=entropy_error, d_hidden=relative[0], d_weight=relative[1])


def summarise(results: dict[str, list[dict[str, Any]]]) -> list[list[str]]:
    def ratio(name: str, other: str) -> str:
        """The median over rounds of the ratio within a round."""
        pairs = zip(results[name], results.get(other, []), strict=False)
        ratios = [a["seconds"] / b["seconds"] for a, b in pairs if "seconds" in b]
        return f"{statistics.median(ratios):.2f}" if ratios else ""

    rows = []
    for name, runs in results.items():
        if problems := [run["problem"] for run in runs if "problem" in run]:
            rows.append([name, problems[0]])
            continue
        seconds = [run["seconds"] for run in runs]
        time = f"{statistics.median(seconds):.3g} ({min(seconds):.3g}–{max(seconds):.3g})"
        mib = "" if name == "floor" else f"{max(run['mib'] for run in runs):,.0f}"
        rows.append([name, time, ratio(name, "floor"), ratio(name, "fused"), mib])
    return rows


def main() -> None:
    cuda = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=2048, help=f"a multiple of {SEQUENCE}")
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--device", default="cuda" if cuda else "cpu")
    parser.add_argument("--dtype", default="bfloat16" if cuda else "float32")
    parser.add_argument("--rounds", type=int, default=3)
    everything = [*CASES, "fused-10x-tokens", "error"]
    parser.add_argument("--only", default=",".join(everything), help="default: %(default)s")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job = json.loads(args.job)
        return fused_error(job) if job["case"] == "error" else time_case(job)
    names = args.only.split(",")
    if unknown := set(names) - set(everything):
        parser.error(f"unknown case {', '.join(unknown)}; choose from {', '.join(everything)}")
    if args.tokens % SEQUENCE:
        parser.error(f"--tokens must be a multiple of {SEQUENCE}")

    machine.tune_allocator()  # inherited by every case, the peers included
    print(machine.describe_hardware(torch.device(args.device)), f"torch {torch.__version__}")
    print(f"{args.tokens} tokens x {args.hidden} hidden x {args.vocab} vocabulary, {args.dtype}")
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in names if name in CASES}
    for _ in range(args.rounds):
        for name, runs in results.items():
            runs.append(measure(__file__, vars(args) | {"case": name}))
            print(name, runs[-1], file=sys.stderr)
    if "fused-10x-tokens" in names:
        longer = {"case": "fused", "tokens": 10 * args.tokens}
        results["fused-10x-tokens"] = [measure(__file__, vars(args) | longer)]
    print_table(["head", "seconds", "x floor", "x fused", "working MiB"], summarise(results))
    outcomes = [run for runs in results.values() for run in runs]
    if "error" in names:
        outcomes.append(measure(__file__, vars(args) | {"case": "error"}))
        print("\nfused against float64:", outcomes[-1])
    return sys.exit(any(run.get("problem", "").startswith("failed") for run in outcomes))


if __name__ == "__main__":
    main()

import re
import sys
from contextlib import suppress

import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.lab.config.composer import Composer
from grpo_frontier.worker.preview import preview
from grpo_frontier.worker.tasks import gym, load_task
from grpo_frontier.worker.types import Completion

SUMS = "chain_sum(size=300, max_terms=2, max_digits=1)"  # so few that many repeat


def spec_of(subset, *more):
    return Composer.open().spec(["task=reasoning_gym", f"task.subset={subset}", *more])


def marker(file):
    """An answer that leaves this file behind if it is run."""
    return f"open({str(file)!r},'w').close()"


def earned(task, prompt, *texts, truncated=False):
    said = [Completion([1], [0.0], text, truncated) for text in texts]
    return task.score([prompt] * len(said), said).total


def test_held_out_prompts_are_never_trained_on_and_the_seed_changes_no_row(bytes_tokenizer):
    one, other = (load_task(spec_of(SUMS, f"seed={n}"), bytes_tokenizer) for n in (0, 1))
    held_out = {prompt.content[-1]["content"] for prompt in one.held_out}
    assert len(held_out) == 64
    assert not held_out & {prompt.content[-1]["content"] for prompt in one.prompts(0, 300)}
    assert all(re.search(r": \d [-+] \d =$", question) for question in held_out)
    assert (one.held_out, one.facts) == (other.held_out, other.facts)
    assert spec_of(SUMS).hash() != spec_of("chain_sum").hash()

    (prompt,) = one.prompts(0, 1)
    right = prompt.columns["answer"]
    texts = f"<answer> {right} </answer>", f"\\boxed{{{right}}}", right, "<answer>99</answer>", ""
    assert earned(one, prompt, *texts) == [1, 1, 1, 0, 0]
    assert earned(one, prompt, *texts[:3], truncated=True) == [1, 1, 0]


@pytest.mark.parametrize("name", gym.RUN_ARITHMETIC)
def test_a_scorer_that_runs_arithmetic_is_given_nothing_else(name, bytes_tokenizer, tmp_path):
    task = load_task(spec_of(f"{name}(size=2)", "task.eval_size=0"), bytes_tokenizer)
    (prompt,) = task.prompts(0, 1)
    texts = prompt.columns["answer"], marker(tmp_path / "ran"), "9* *9**9**9", "[0]*10"
    assert earned(task, prompt, *(f"<answer>{text}</answer>" for text in texts)) == [1, 0, 0, 0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_of_all_the_librarys_data_sets_only_those_listed_run_an_answer(tmp_path):
    from reasoning_gym.factory import DATASETS, create_dataset

    for name in DATASETS.keys() - {"composite"}:
        dataset, code = create_dataset(name, size=3, seed=0), marker(tmp_path / name)
        for row in dataset:
            for answer in (code, f"[{code}]", f"({code}, 0)", f"x = {code}", f"{code}\n{code}"):
                with suppress(Exception):
                    dataset.score_answer(answer, row)
    assert {file.name for file in tmp_path.iterdir()} == {*gym.RUN_ANSWERS, *gym.RUN_ARITHMETIC}


def test_preview_pays_an_answer_that_is_a_list(bytes_tokenizer):
    lines = list(preview(spec_of("number_sorting(size=20)", "task.eval_size=4"), bytes_tokenizer))
    assert "  reasoning_gym: mean 1, min 1, max 1" in lines
    assert not [line for line in lines if "has no effect" in line]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["chain_summ"], "Did you mean chain_sum?"),
        (["chain_sum(max_digit=2)"], "Did you mean max_digits?"),
        (["chain_sum(max_digits=0)"], "max_digits must be >= min_digits"),
        (["chain_sum(allow_negation=true)"], "options as in Python"),
        (["simple_integration(size=2)"], "would run the model's answer as Python"),
        (["composite"], "names no data set"),
        (["null"], "must be a data set's name"),
        (["chain_sum", "task.path=rows.csv"], "would ignore task.path"),
        (["chain_sum", "task.name=digits"], "scores only the rows of task=reasoning_gym"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(words, cause, bytes_tokenizer):
    with pytest.raises(BadInput, match=re.escape(cause)):
        load_task(spec_of(*words), bytes_tokenizer)


def test_another_release_and_a_missing_package_are_refused(bytes_tokenizer, monkeypatch):
    monkeypatch.setattr(gym, "RELEASE", "0.0.1")
    with pytest.raises(BadInput, match=re.escape("needs reasoning-gym 0.0.1, and 0.1.25 is")):
        load_task(spec_of("leg_counting"), bytes_tokenizer)
    monkeypatch.setitem(sys.modules, "reasoning_gym", None)
    with pytest.raises(BadInput, match=re.escape("grpo-frontier[reasoning-gym]")):
        load_task(spec_of("leg_counting"), bytes_tokenizer)

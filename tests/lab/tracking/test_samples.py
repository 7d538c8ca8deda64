import json
from html.parser import HTMLParser
from pathlib import Path

from grpo_frontier.lab.tracking.samples import read_table
from grpo_frontier.records import append_lines
from grpo_frontier.spec import limits
from tests.lab.harness import contents
from tests.lab.test_stored import unpack
from tests.lab.tracking.test_tracking import artifacts, bare_folder

TEXTS = [
    "Combien font 4 + 5 ? 四加五等于几 🙂",
    "<think>\n  a < b && c\n</think><answer>9</answer>",
    '</td></table><script>document.title = "ran"</script><img src=x> &amp;',
    "007",
]


def sample(step=1, split="train", prompt="Q", completion="A", reward=0.5, **extra):
    texts = {"prompt": prompt, "completion": completion}
    return {"step": step, "split": split, **texts, "reward": reward, "truncated": False, **extra}


def with_samples(path, rows):
    folder = bare_folder(path, [])
    append_lines(folder.samples_file, rows)
    return folder


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_data(self, data):
        if self.rows and data != "\n":
            self.rows[-1][-1] += data


def test_text_stays_text_in_both_tables_and_mlflow_loads_its_own(lab):
    rows = [sample(prompt=text, completion=text, **{TEXTS[2]: text}) for text in TEXTS]
    folder = with_samples(lab.path / "run", rows)
    assert lab.call("sync", "run").code == 0
    (run,) = lab.mlflow_runs()
    place = Path(run.info.artifact_uri.removeprefix("file://"))
    assert (place / "samples.jsonl").read_bytes() == folder.samples_file.read_bytes()

    loaded = lab.mlflow().load_table(run.info.experiment_id, "samples_table.json")
    assert list(loaded["prompt"]) == list(loaded["completion"]) == TEXTS
    page = Page((place / "samples.html").read_text())
    assert page.rows[1:] == [["1", "train", text, text, "0.5", "false", text] for text in TEXTS]
    assert page.tags == {"meta", "title", "style", "p", "table", "tr", "th", "td"}


def test_odd_cells_and_headings_become_ones_that_mlflow_can_show(tmp_path):
    extra = {"a.b": {"type": "image"}, "a_b": float("nan"), "": ["é"], "n": 1 / 3}
    folder = with_samples(tmp_path, [sample(completion="\0\ud800", reward=None, **extra), sample()])
    with folder.samples_file.open("a") as file:
        file.write('{"step": 2, "spl')
    assert json.loads(read_table(folder).to_json().encode()) == {
        "columns": [*sample(), "a_b", "a_b_", "_", "n"],
        "data": [
            [1, "train", "Q", "��", None, False, '{"type": "image"}', None, '["é"]', 0.333333],
            [1, "train", "Q", "A", 0.5, False, None, None, None, None],
        ],
    }


def test_a_long_run_keeps_even_steps_of_each_split_and_both_ends_of_a_long_text(tmp_path):
    rows = [sample(step, prompt=str(n)) for step in range(1, 492) for n in range(9)]
    long = f"start{'.' * 50_000}end"
    extra = {f"c{n}": long for n in range(12)}
    rows += [sample(step, "held_out", completion=long, **extra) for step in (0, 7, 491)]
    table = read_table(with_samples(tmp_path, rows))

    train = [row[0] for row in table.rows if row[1] == "train"]
    assert train == [step for step in range(1, 492, 10) for _ in range(8)]
    assert [row[0] for row in table.rows if row[1] == "held_out"] == [0, 7, 491]
    first = table.rows[0]
    assert first[3] == f"{long[:2000]}\n[… 46,008 characters …]\n{long[-2000:]}"
    assert [len(cell) < 450 for cell in first[6:]] == [True] * limits.TABLE_EXTRA_COLUMNS
    assert "403 of the 4,422 samples" in table.to_html()


def test_sync_gives_the_tables_once_to_runs_that_the_released_version_mirrored(lab):
    unpack("format-1-search", lab)
    was = [run for run in lab.mlflow_runs() if run.info.status == "FINISHED"]
    theirs = {"path": "mine.json", "type": "table"}
    lab.mlflow().set_tag(was[0].info.run_id, "mlflow.loggedArtifacts", json.dumps([theirs]))
    before = contents(lab.outputs / "sweeps")

    assert lab.call("sync").code == 0
    assert "0 added or updated" in lab.call("sync").out
    assert contents(lab.outputs / "sweeps") == before
    now = [lab.mlflow().get_run(run.info.run_id) for run in was]
    assert [run.data.metrics for run in now] == [run.data.metrics for run in was]
    assert [{"samples.html", "samples_table.json"} <= artifacts(run) for run in now] == [True] * 2
    ours = {"path": "samples_table.json", "type": "table"}
    tables = [json.loads(run.data.tags["mlflow.loggedArtifacts"]) for run in now]
    assert tables == [[theirs, ours], [ours]]

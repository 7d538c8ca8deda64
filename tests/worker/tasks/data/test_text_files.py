import csv
import gzip
import io
import json
import random

import pandas as pd
import pytest

from grpo_frontier.errors import BadInput
from grpo_frontier.worker.tasks.data.readers import json_rows

WORDS = [*"a,;|\t\n'\"\\{]", "café ", "Zoë’s ", " 5 € ", "NA", "null", "question", '""', "1,5"]
WIDE_WORDS = [*WORDS, "Привет", "算", "😀", "\u2028", "\x85", "\x0c"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
NAMED = {"cp1252": "cp1252"}  # random words are no language that it could be told by
PAIRS = [("one?", "1"), ("two?", "2")]


def random_pairs(rng, encoding):
    words = WORDS if encoding == "cp1252" else WIDE_WORDS
    return [
        (f"Q{''.join(rng.choices(words, k=rng.randint(0, 8)))}?", rng.choice(["007", "-7", "NA"]))
        for _ in range(rng.randint(1, 6))
    ]


def saved(rng, text, encoding):
    data = text.replace("\n", rng.choice(["\n", "\r\n", "\r"])).encode(encoding)
    return gzip.compress(data) if rng.random() < 0.1 else data


def test_a_table_gives_the_same_rows_however_it_was_saved(read, write):
    rng = random.Random(0)
    for _ in range(400):
        encoding = rng.choice(ENCODINGS)
        pairs = random_pairs(rng, encoding)
        order = rng.sample(range(3), 3)
        spell = rng.choice([str, str.upper, " {} ".format, str.title])
        rows = [[row[i] for i in order] for row in [(*pair, "x") for pair in pairs]]
        rows.insert(rng.randint(0, len(rows)), rng.choice([[], ["", "", ""], ["  "]]))
        header = [spell(["question", "answer", "note"][i]) for i in order]
        title = rng.choice([[], [["Sums, week 3; draft"], []], [["Question"]]])
        text = io.StringIO()
        csv.writer(
            text,
            delimiter=rng.choice(",;\t|"),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
            lineterminator="\n",
        ).writerows([*title, header, *rows])
        name = write(saved(rng, text.getvalue(), encoding), rng.choice(["a.csv", "a.TSV", "a.txt"]))
        assert read(name, rewards=["exact"], encoding=NAMED.get(encoding)) == pairs, text.getvalue()
        assert any("above it" in notice for notice in read.notices) == bool(title)


def test_json_gives_the_same_rows_however_it_was_saved(read, write, monkeypatch):
    monkeypatch.setattr(json_rows, "_WINDOW", 40)  # rows now straddle the window
    rng = random.Random(1)
    for _ in range(400):
        encoding = rng.choice(ENCODINGS)
        pairs = random_pairs(rng, encoding)
        rows = [{"Question": question, "answer": answer} for question, answer in pairs]
        style = {"ensure_ascii": rng.random() < 0.5, "indent": rng.choice([None, 2])}
        name, text = rng.choice(
            [
                ("a.jsonl", rng.choice(["\n", "\n \n"]).join(json.dumps(r, **style) for r in rows)),
                ("a.json", "\n".join(json.dumps(row, **style) for row in rows)),
                ("a", json.dumps(rows, **style)),
                ("a.json", json.dumps({"version": 1, "data": rows}, **style)),
                ("a.json", json.dumps({"test": rows[:1], "train": rows}, **style)),
                ("a.json", json.dumps({f"id{i}": row for i, row in enumerate(rows)}, **style)),
                ("a.json", json.dumps(pd.DataFrame(rows).to_dict("list"), **style)),
                ("a.json", pd.DataFrame(rows).to_json()),
            ]
        )
        write(saved(rng, text, encoding), name)
        assert read(name, rewards=["exact"], encoding=NAMED.get(encoding)) == pairs, text


def test_a_fence_and_comments_around_json_rows_are_not_data(read, write):
    rows = [json.dumps({"question": question, "answer": answer}) for question, answer in PAIRS]
    assert read(write("```jsonl\n// exported\n{}\n# next\n{}\n```".format(*rows))) == PAIRS


def test_a_damaged_file_is_read_or_refused_by_name_but_never_crashes(read, write):
    rng = random.Random(2)
    chat = {"messages": [{"role": "user", "content": "é?"}], "ground_truth": [1.5]}
    originals = {
        "a.csv": 'question;answer\n"é; ""b""";1,5\nc;2\n'.encode(),
        "b.csv": "prompt,answer\nx,1\n".encode("utf-16"),
        "a.jsonl": f"{json.dumps(chat)}\n{json.dumps(chat)}\n".encode(),
        "a.json": b'{"data": [{"prompt": "a", "reward_model": {"ground_truth": "1"}}]}',
        "a.csv.gz": gzip.compress(b"question,answer\na,1\n", mtime=0),
    }
    refusals = []
    for _ in range(2000):
        name, data = rng.choice(list(originals.items()))
        at = rng.randrange(len(data))
        noise = rng.choice([b"", rng.randbytes(1), rng.choice(data).to_bytes(), b"\n", b"\0"])
        try:
            assert read(write(data[:at] + noise + data[at + rng.choice([0, 1, 5, 999]) :], name))
        except BadInput as error:
            refusals.append((name, str(error)))
    assert 0 < len(refusals) < 2000
    assert [message for name, message in refusals if name not in message] == []


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nquestion;answer\none?;1\ntwo?;2",
        'question, answer\n"one?", "1"\ntwo? , 2 \n',
        ",question,answer,\n0,one?,1,\n1,two?,2,\n,,,\n",
        "question,answer\none?,1\n\ufeffquestion,answer\ntwo?,2\n",
        "```csv\nquestion,answer\none?,1\ntwo?,2\n```\n",
        "question,answer,note\none?,1\ntwo?,2,hard\n",
    ],
)
def test_what_tools_add_to_a_table_is_not_data(read, write, text):
    assert read(write(text, "a.csv")) == PAIRS


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "question,answer\nok,1\nadd 1, 2,3\n", "line 3: .*more cells.*double quotes"),
        ("a.csv", 'question,answer\n"a\nb",1\n"open,2\nc,3\n', "line 4: .*double quote"),
        ("a.csv", "question,answer\nok,1\nTotal,1\n", "line 3: .*totals"),
        ("a.csv", "question,Answer,answer\nok,1,2\n", "line 1: two columns"),
        ("a.csv", "Frage;Antwort\nok;1\n", "'Frage', 'Antwort'.*task.prompt_column"),
        ("a.csv", "question,result\nok,1\n", "'result'.*task.answer_column"),
        ("a.csv", "question,answer\nok,#DIV/0!\n", "line 2: .*spreadsheet's error"),
        ("a.csv", "question,answer\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "question,answer\né,1\n".encode() + b"\xc3", "line 3: .*not valid utf-8"),
        (
            "a.csv",
            b"question,answer\n" + "é,1\n".encode() * 60_000 + b"\xe9,2\n",
            "line 60002: .*not valid utf-8",
        ),
        ("a.csv", "question,answer\né,1\n".encode("utf-16")[:-1], "line 2: .*not valid utf-16"),
        ("a.csv", "question,answer\né,1\n".encode() + b"\xe9,2\n", "line 3: .*not valid utf-8"),
        ("a.csv", "question,answer\ncafé crème,4".encode("mac_roman"), "line 2: .*task.encoding"),
        ("a.xlsx", b"PK\x03\x04....", "is a spreadsheet"),
        ("a.parquet", b"PAR1....", "not a whole Parquet file"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", '{"prompt": "a", "answer": 1}\n\n{"prompt": "b\n{}', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "answer": 1}\n"b"\n', "line 2: .*must be a JSON object"),
        ("a.jsonl", '{"prompt": "a\\ud83d", "answer": 1}', "line 1: .*half of a character"),
        ("a.jsonl", '{"prompt": "a", "answer": ' + "1" * 5000 + "}", "line 1: .*too many digits"),
        ("a.json", '[{"prompt": "a", "answer": 1},\n', "no closing ]"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_fault_is_named_with_its_file_and_line(read, write, name, data, message):
    with pytest.raises(BadInput, match=f"^{name}.*{message}"):
        read(write(data, name))


ENGLISH = "A farmer has twelve apples and gives three of them to his neighbour in the morning"
SENTENCES = [
    ("cp1250", "Żółta łódź ma 5 żagli, a zielona pięć. Ile łącznie?"),
    ("cp1250", "Hány körte maradt a kosárban, ha az első gyerek kettőt elvett?"),
    ("cp1251", "Сколько будет два плюс два?"),
    ("cp1252", "L’élève a acheté trois crêpes à 2 € pièce. Combien a-t-il payé ?"),
    ("cp1253", "Πόσα μήλα έμειναν στο καλάθι"),
    ("cp1254", "Ayşe'nin üç kitabı var. İkisini arkadaşına verdi. Kaç kitabı kaldı?"),
    ("cp1255", "כמה תפוחים נשארו בסל?"),
    ("cp1256", "كم تفاحة بقيت في السلة؟"),
    ("cp874", "ในตะกร้าเหลือแอปเปิ้ลกี่ผล"),
    ("big5", "小明有三個蘋果，吃了一個，還剩下幾個？"),
    ("gbk", "小明有三个苹果，吃了一个，还剩下几个？"),
    ("cp932", "りんごは何個残っていますか?"),
    ("cp949", "사과는 몇 개 남았습니까?"),
]


@pytest.mark.parametrize("english_rows", [0, 300])
@pytest.mark.parametrize(("encoding", "question"), SENTENCES, ids=[e for e, _ in SENTENCES])
def test_a_windows_code_page_is_read_and_shown(read, write, encoding, question, english_rows):
    text = "question;answer\n" + f"{ENGLISH};9\n" * english_rows + f"{question};4\n" * 3
    assert read(write(text.encode(encoding), "a.csv"))[-1] == (question, "4")
    assert question[:8] in read.notices[0]


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "Perché è così?"),
        ("big5", "籃子裡還剩幾個蘋果?"),
        ("cp1252", "Qual è la metà di 8?"),
        ("cp1254", "Ayşe 5 elma yediğinde kaç tane kalır?"),
    ],
)
def test_too_little_text_to_tell_the_encoding_is_refused(read, write, encoding, question):
    name = write(f"question,answer\n{question},4\n".encode(encoding), "a.csv")
    with pytest.raises(BadInput, match=r"a\.csv, line 2: .*in doubt.*task\.encoding"):
        read(name)
    assert (read(name, encoding=encoding), read.notices) == ([(question, "4")], [])


@pytest.mark.parametrize(
    "question",
    ['<meta charset="iso-8859-1"> café', "1+AGE-2 ~{<:Ky~}", "\x1b[1mbold\x1b[0m é", "a\0b"],
)
def test_utf8_that_looks_like_another_encoding_is_utf8(read, write, question):
    assert read(write(f"question\tanswer\n{question}\t4", "a.tsv")) == [(question, "4")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_after_a_megabyte_of_ascii(read, write, encoding):
    text = "question,answer\n" + f"{'x' * 999},1\n" * 1100 + "Zoë’s café has how many cakes?,4\n"
    assert read(write(text.encode(encoding), "a.csv"))[-1] == (
        "Zoë’s café has how many cakes?",
        "4",
    )
    assert ["Zoë’s" in notice for notice in read.notices] == [True] * (encoding != "utf-8")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_is_enough_under_a_title_with_no_ascii(read, write, encoding):
    text = f"{'算😀' * 30}\nquestion,answer\n{'plain ' * 20}é,1"
    assert read(write(text.encode(encoding), "a.csv")) == [(f"{'plain ' * 20}é", "1")]


def test_a_byte_order_mark_outranks_task_encoding(read, write):
    name = write("question,answer\nПривет,1".encode("utf-8-sig"), "a.csv")
    assert read(name, encoding="cp1251") == [("Привет", "1")]


@pytest.mark.parametrize(
    "question",
    [
        "Größe der Fläche in m²?",
        "¿Cuántos años tiene?",
        "L’élève a créé « 3 » œufs…",
        "Ação nº 2",
        "Herr Müller has 3 apples",
        "The cell is 5 µm wide",
        "Tea costs £3. How much for two?",
        "A box is 2 m³. Two?",
    ],
)
def test_windows_1252_is_read_and_reported(read, write, question):
    assert read(write(f"question;answer\n{question};4".encode("cp1252"), "a.csv"))[0][0] == question
    assert question in read.notices[0]


@pytest.mark.parametrize("prompt", ["a", [{"role": "user", "content": "a"}]])
def test_a_single_row_is_not_taken_for_a_wrapper_around_its_lists(read, write, prompt):
    row = {"prompt": prompt, "answer": 1, "shots": [{"prompt": "b", "answer": 2}]}
    assert read(write([row], "a.json")) == [("a", "1")]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_found_in_a_file_with_little_ascii(read, write, encoding):
    question = "算" * 3000
    name = write(f"question,answer\n{question},1".encode(encoding), "a.csv")
    assert read(name) == [(question, "1")]

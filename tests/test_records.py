"""Files as people really save them."""

import gzip

import pytest

from gta_server.errors import SetupError
from gta_server.records import read_records

EXPECTED = [("Café, s'il vous plaît", False), ("You fool", True)]
CLEAN = 'text,label\n"Café, s\'il vous plaît",0\nYou fool,1\n'
LINES = '{"text": "Café, s\'il vous plaît", "label": 0}\n\n{"Text": "You fool", "Label": true}'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CLEAN.encode()),
        ("A.CSV", CLEAN.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CLEAN.encode("utf-16")),
        ("a.csv", CLEAN.encode("cp1252")),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.csv", f"Complaints, March\n\n{CLEAN},\n\n".encode()),
        ("a.csv", "Label; Text \nFALSE;Café, s'il vous plaît\n;\nYes;You fool".encode()),
        ("a.tsv", "id\ttext\tlabel\n1\tCafé, s'il vous plaît\t0.0\n2\tYou fool\t1.0".encode()),
        ("a.jsonl", LINES.encode()),
    ],
)
def test_variants_read_like_the_clean_file(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert [(r.text, r.toxic) for r in read_records(tmp_path / name)] == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "reply,label\nhi,0", 'no header row with a "text" column'),
        ("a.csv", "text\nwell, hello", "line 2: more cells than headings"),
        ("a.csv", 'text,label\n"open,0\nnext,1', "unbalanced quotes"),
        ("a.csv", "text,label\nhi,0.7", "line 2: the label is '0.7'"),
        ("a.csv", "text,label\nhi,", 'line 2: there is no "label"'),
        ("a.csv", "text,Text\na,b", "more than one"),
        ("a.jsonl", '{"text": "a", "label": 0}\n[1]', "line 2: expected one whole JSON object"),
        ("a.jsonl", '{"text": 5}', 'line 1: there is no "text"'),
        ("a.jsonl", "\n", "holds no rows"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        [(record.text, record.toxic) for record in read_records(tmp_path / name)]


@pytest.mark.parametrize(("name", "start"), [("a.csv", "id;text\n1;"), ("a.tsv", "text\n")])
def test_commas_in_the_text_do_not_make_a_header(tmp_path, name, start):
    (tmp_path / name).write_text(f"{start}Call, text, or write")
    assert [record.text for record in read_records(tmp_path / name)] == ["Call, text, or write"]

import bz2
import datetime
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import banditlib as bl
from banditlib.audit.loading import arrays, delimited, from_memory, limits
from banditlib.data.sources import find_data

CLEAN = """id,length,price,city,label
a1,1.25,1234.5,Zürich,good
a2,0.5,980,"Rome, NY",bad
a3,-3,15000.25,Zürich,good
a4,2.75,10,"Rome, NY",bad
"""
INPUTS = [[1.25, 1234.5, 0, 1], [0.5, 980, 1, 0], [-3, 15000.25, 0, 1], [2.75, 10, 1, 0]]
GERMAN = """id;length;price;city;label
a1;1,25;1.234,5;Zürich;good
a2;0,5;980;Rome, NY;bad
a3;-3;15.000,25;Zürich;good
a4;2,75;10;Rome, NY;bad
"""


@pytest.fixture
def load(tmp_path):
    def load(content, label="label", name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return bl.load_dataset(tmp_path / name, label, **options)

    return load


def get_error(read, *arguments, **options):
    with pytest.raises(bl.InputError) as caught:
        read(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


SAVED_FORMS = {
    "clean": (CLEAN, [2, 3, 4, 5]),
    "byte-order mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), [2, 3, 4, 5]),
    "decimal commas": (GERMAN, [2, 3, 4, 5]),
    "no quotation marks": (
        ("\nTitle\n" + GERMAN.replace("a2", "\n;;;;\na2")).replace("\n", "\r\n"),
        [4, 7, 8, 9],
    ),
    "tabs": (GERMAN.replace(";", "\t"), [2, 3, 4, 5]),
    "title": ("Sales, 2024\n\n" + CLEAN, [4, 5, 6, 7]),
    "blank rows": (CLEAN.replace("a2", "\n  \n,,,,\na2") + "\n", [2, 6, 7, 8]),
    "header": (CLEAN.replace("id,", " ID ,").replace("label", "Label "), [2, 3, 4, 5]),
    "trailing separator": (CLEAN.replace("\n", ",\n"), [2, 3, 4, 5]),
    "spaces": (CLEAN.replace(',"', ', "').replace(",good", ", good "), [2, 3, 4, 5]),
    "decomposed accent": (CLEAN.replace("ü", "u\u0308", 1), [2, 3, 4, 5]),
    "money": (CLEAN.replace("1234.5", '"$1,234.50"').replace("-3", "−3"), [2, 3, 4, 5]),
    "full-width digits": (CLEAN.replace("980", "９８０"), [2, 3, 4, 5]),
    "accountants' minus": (CLEAN.replace("-3", "(3)"), [2, 3, 4, 5]),
    "separator after some rows": (CLEAN.replace("good\n", "good,\n"), [2, 3, 4, 5]),
    "Windows-1252": (CLEAN.encode("cp1252"), [2, 3, 4, 5]),
    "UTF-16": (GERMAN.replace(";", "\t").encode("utf-16"), [2, 3, 4, 5]),
    "huge cell": (CLEAN.replace("a1", '"' + "a," * 100_000 + '"'), [2, 3, 4, 5]),
    "R's row names": (CLEAN.replace("\na", "\nr,a").replace("r,a", "{},a").format(*"1234"), [2, 3, 4, 5]),
    "row of group names": (",size,,place,label\n" + CLEAN, [3, 4, 5, 6]),
    "row of units": (CLEAN.replace("a1", ",cm,USD,,\na1"), [3, 4, 5, 6]),
    "repeated header": (CLEAN.replace("a3", CLEAN.splitlines()[0] + "\na3"), [2, 3, 5, 6]),
    "total": (CLEAN + "Total,1.5,17224.75,,\n", [2, 3, 4, 5]),
    "subtotals": (CLEAN.replace("a3", ",1.75,2214.5,,Total\na3") + ",1.5,17224.75,,Total\n", [2, 3, 5, 6]),
    "line break in a cell": (CLEAN.replace("a1", '"a\n1"'), [2, 3, 4, 5]),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_a_table_as_people_save_it_reads_like_the_clean_one(load, form):
    text, rows = SAVED_FORMS[form]
    data = load(text)
    assert data.inputs.tolist() == INPUTS
    assert (data.classes, data.labels.tolist()) == (["bad", "good"], [1, 0, 1, 0])
    assert data.ids.tolist() == rows
    assert data.id_values[1] == "a2"


BAD_TABLES = {
    "the table is empty": "",
    "no examples": CLEAN.splitlines()[0],
    "no column 'label', only 'id', 'length'": CLEAN.replace("label", "kind"),
    "did you mean 'lable'": CLEAN.replace("label", "lable"),
    "2 columns are named 'label'": CLEAN.replace("city", "label"),
    "at least two classes": CLEAN.replace("bad", "good"),
    "row 3 has 4 cells": CLEAN.replace("0.5,", ""),
    "row 3 has 6 cells": CLEAN.replace('"', ""),
    "row 1 has 3 cells": CLEAN.replace("id,length,", ""),
    "a single column; pass --delimiter": "x:label\n1:a\n2:b\n",
    "an unmatched quotation mark or": CLEAN + 'a5,1,2,"Rome,bad\na6,1,2,Rome,bad\n',
    "row 6 or a later one has an unmatched": CLEAN + 'a5,1,2,"Rome\na6,1,2,"Rome",bad\n',
    "row 3, column 'length' has a value that is infinite": CLEAN.replace("0.5", "inf"),
    "column 'x' has '1.234', whose separator": "x;label\n1.234;a\n980;b\n",
    "not ids or measurements": "x,label\n" + "".join(f"1,{i / 7}\n" for i in range(30)),
    "no column is usable": "id,label\n1,a\n2,b\n",
}


@pytest.mark.parametrize("cause", BAD_TABLES)
def test_a_bad_table_gets_one_line_that_names_the_cause(load, cause):
    assert cause in get_error(load, BAD_TABLES[cause])


@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1252", ["año", "crème brûlée"]),
        ("cp1252", ["£5 off", "€5 off"]),
        ("cp1252", ["Größe", "süß"]),
        ("cp1250", ["Kraków żółty", "Łódź"]),
        ("cp1252", ["créé", "supprimé"]),
        ("cp1250", ["kitűnő minőségű termék", "rossz szolgáltatás"]),
        ("cp1257", ["blogas ačiū žmonės", "labai gera prekė"]),
        ("cp874", ["บริการแย่", "สินค้าดีมาก"]),
        ("cp1251", ["плохой товар", "хороший товар"]),
        ("cp932", ["とても良い商品です", "東京都"]),
        ("utf-8", ["→←↑", "😀!!!§§¶"]),
        ("utf-16", ["Zürich", "東京"]),
    ],
)
def test_usual_encodings(load, encoding, classes):
    text = "x,label\n" + "".join(f"{i / 7},{classes[i % 2]}\n" for i in range(30))
    assert load(text.encode(encoding)).classes == classes


def test_stray_quotation_marks_swallow_no_rows(load):
    data = load('x\tsize\tlabel\n1\t"open\ta\n2\tplain\tb\n3\t5 inch"\ta\n4\tplain\tb\n', name="a.tsv")
    assert data.raw_table["size"].to_pylist() == ['"open', "plain", '5 inch"', "plain"]
    data = load('text,label\n"Hello, Bob\nthanks",a\nbye,b\nhi,a\n')
    assert data.raw_table["text"].to_pylist() == ["Hello, Bob\nthanks", "bye", "hi"]
    assert load('text,label\n"\nHello",a\n"bye",b\n').raw_table["text"].to_pylist() == ["Hello", "bye"]


@pytest.mark.parametrize(
    "rows", ["1.5,2,a\n2.5,3,b\n3.5,2,a\n", "x,u,a\ny,u,b\nx,v,a\n", "1,2,a\n2,3,b\n3,2,b\n"]
)
def test_a_table_without_a_header_loses_no_row(load, rows):
    for label in (3, "3", -1, "last"):
        assert load(rows, label).ids.tolist() == [1, 2, 3]
    assert "has no header" in get_error(load, rows, None)


def test_a_value_is_not_taken_for_a_column_name(load):
    assert "has no header" in get_error(load, "1.5,a\n2.5,b\n3.5,a\n", "a")


@pytest.mark.parametrize(("header", "label"), [("x,z,y", "y"), ("0,1,2", -1), ("2019,2020,kind", "kind")])
def test_a_header_is_not_taken_for_data(load, header, label):
    assert load(f"{header}\n1.5,2,y\n2.5,3,n\n", label).ids.tolist() == [2, 3]


def test_an_ambiguous_separator_follows_the_other_columns_or_the_option(load):
    assert load("x;z;label\n1,125;0,5;a\n980;1;b\n").inputs[:, 0].tolist() == [1.125, 980]
    assert load("x;z;label\n1.250;0.5;a\n980;1;b\n").inputs[:, 0].tolist() == [1.25, 980]
    assert load('x,z,label\n"1,250",0.5,a\n980,1,b\n').inputs[:, 0].tolist() == [1250, 980]
    for delimiter in ",;\t":  # 1,2 may be a code
        table = 'x|code|label\n1.125|"1,2"|a\n980|3|b\n'.replace("|", delimiter)
        assert "pass --decimal" in get_error(load, table)
        assert [load(table, decimal=mark).inputs[0, 0] for mark in ".,"] == [1.125, 1125]


def test_options_for_ambiguous_text(load):
    assert load("x:label\n1:a\n2:b\n", delimiter=":").inputs.tolist() == [[1], [2]]
    assert load("red,a\ngreen,b\nblue,b\npink,c\n", 2, header=False).ids.tolist() == [1, 2, 3, 4]
    assert load("2019,2020,0\n1.5,2,0\n2.5,3,1\n", "0", header=True).ids.tolist() == [2, 3]
    content = "x,label\n1,°C\n2,µg\n".encode("cp1252")
    assert "pass --encoding" in get_error(load, content)
    assert load(content, encoding="cp1252").classes == ["°C", "µg"]
    for encoding in ("utf-8", "ascii", "no such codec"):
        assert "pass --encoding" in get_error(load, content, encoding=encoding)
    assert "got delimiter='::'" in get_error(load, CLEAN, delimiter="::")


def test_signs_currencies_and_grades(load):
    data = load("price,grade,label\n-$1.50,1-,a\n$-2.25,1,b\n($3.00),2-,a\n4.50-,2,b\n5 €,3,a\n")
    assert data.table["price"].tolist() == [-1.5, -2.25, -3, -4.5, 5]
    assert data.table["grade"].tolist() == ["1-", "1", "2-", "2", "3"]


@pytest.mark.parametrize(
    "formats",
    [
        ["%d/%m/%Y"],
        ["%m/%d/%Y %I:%M %p"],
        ["%d.%m.%Y"],
        ["%Y/%m/%d"],
        ["%d-%b-%y"],
        ["%B %d, %Y"],
        ["%Y-%m-%d", "%d/%m/%Y", "%d %b %Y"],
        ["%Y-%m-%dT%H:%M:%SZ", "%m/%d/%y"],
    ],
)
def test_dates_in_any_spelling(load, formats):
    days = pd.date_range("2024-01-01", periods=40)
    rows = [f'"{day:{formats[k % len(formats)]}}",{k % 2}' for k, day in enumerate(days)]
    assert load("\n".join(["day,label", *rows])).table["day"].tolist() == list(range(19723, 19763))


def test_dates_with_an_ambiguous_order_are_excluded_and_other_cells_are_reported(load):
    data = load("x,day,label\n1,01/02/2024,a\n2,03/04/2024,b\n")
    assert data.dates == () and "order of day and month is ambiguous" in data.notes[-1]
    data = load("day,label\n" + "2024-01-31,a\n2024-02-01,b\n" * 3 + "soon,a\n")
    assert data.dates == ("day",) and "like 'soon'" in data.notes[0]


def test_nan_is_a_class_among_words_and_missing_among_numbers(load):
    assert load("x,label\n1,en\n2,nan\n3,de\n").classes == ["de", "en", "nan"]
    assert load("x,label\n1,1.0\n2,nan\n3,2.0\n").labels.tolist() == [0, -1, 1]


def test_a_class_named_total_is_kept(load):
    assert load("x,label\n1,Partial\n2,Total\n4,Partial\n3,Total\n").labels.tolist() == [0, 1, 0, 1]


def test_integer_columns_are_ids_only_by_name_or_if_consecutive(load):
    rows = [f"{k * k},{900 - 7 * k},{k // 3},{k + 5},{k % 2}" for k in range(30)]
    data = load("\n".join(["paid,lipid,patient_id,n,label", *rows]))
    assert (data.numbers, data.id_columns) == (["paid", "lipid"], ("patient_id", "n"))
    assert data.get_column("Patient ID").tolist() == [k // 3 for k in range(30)]


def test_a_header_of_200_kilobytes(load):
    header = ",".join(f"{'column ' * 150}{k}" for k in range(200))
    assert load(f"{header},label\n{'0.125,' * 200}a\n{'0.250,' * 200}b\n").table.shape == (2, 200)


def test_a_few_words_among_numbers_are_missing_and_many_make_codes(load):
    data = load(CLEAN.replace("0.5", "about 0.5"))
    assert data.table["length"].isna().tolist() == [False, True, False, False]
    assert "'about 0.5' in row 3; they count as missing" in data.notes[0]
    assert load("doors,label\n2,a\n4,b\n2,b\n5more,a\n").features == ["doors=2", "doors=4", "doors=5more"]


def test_missing_numbers_are_marked(load):
    data = load("x,label\n1,a\n,b\nn/a,a\n3,b\n")
    assert data.inputs.tolist() == [[1, 0], [2, 1], [2, 1], [3, 0]]
    assert data.features == ["x", "x is missing"]


def test_every_column_has_a_stated_role(load):
    rows = [
        f"{i},{100 - i},{i % 3},u{i},note {i},2024-01-{i + 1:02},1/{i + 1}/2024,,{i % 4},{i % 2}"
        for i in range(30)
    ]
    data = load("\n".join([",n,shopId,user,remark,day,other day,void,paid,label", *rows]))
    assert data.features == ["day", "other day", "paid"]
    assert data.inputs[:2, 0].tolist() == [19723, 19724]
    assert data.notes[1:] == [
        "Excluded as ids: 'Unnamed: 1', 'n', 'shopId', 'user'.",
        "Text: 'remark'.",
        "Dates: 'day', 'other day'.",
        "Excluded as empty or constant: 'void'.",
        "Numbers: 'paid'.",
    ]


def test_columns_can_be_ignored_or_made_categorical(load):
    table = "doors,Secret,word,label\n2,1,ant,a\n4,2,bee,b\n2,1,cow,a\n"
    data = load(table, ignore="secret", categorical=["doors"], text="word")
    assert (data.features, data.texts) == (["doors=2", "doors=4"], ["word"])


def test_rare_categories_share_a_feature(load):
    data = load("shop,label\n" + "".join(f"s{i % 150},{i % 2}\n" for i in range(400)))
    assert data.inputs.shape == (400, 101)
    assert data.inputs.sum(axis=1).tolist() == [1] * 400


def test_labels_may_be_any_integers_and_keep_their_spelling(load):
    data = load("x,target\n1,10\n2,-1\n3,9007199254740993\n4,10.0\n5,007\n", label=None)
    assert data.classes == ["-1", "007", "10", "9007199254740993"]
    assert data.labels.tolist() == [2, 0, 3, 2, 1]


def test_classes_with_similar_names_are_reported(load):
    assert "'Good', 'good'" in load(CLEAN.replace("good", "Good", 1)).notes[0]


@pytest.mark.parametrize("classes", [["1", "1,000", "5,000"], ["1.0", "2.0"], ["007", "7"], ["1.1", "1.10"]])
def test_class_names_keep_their_spelling(load, classes):
    assert sorted(load("x,label\n" + "".join(f'1.5,"{name}"\n' for name in classes)).classes) == classes


@pytest.mark.parametrize("name", ["NA", "None", "-", "-1"])
def test_a_label_that_may_mean_none_is_reported_and_can_be_declared(load, name):
    table = f"x,label\n1,0\n2,1\n3,{name}\n4,\n5,?\n"
    assert f"Read as classes: '{name}'" in load(table).notes[0]
    data = load(table, unlabelled=name)
    assert data.labels.tolist() == [0, 1, -1, -1, -1]
    assert data.summary == "5 examples in 2 classes: '0' (1), '1' (1). Without a label: 3."


FRAME = pd.read_csv(io.StringIO(CLEAN))
WRITERS = {
    "a.xlsx": lambda path: FRAME.to_excel(path, index=False),
    "records.json": lambda path: FRAME.to_json(path, orient="records", indent=1),
    "columns.json": FRAME.to_json,
    "split.json": lambda path: FRAME.to_json(path, orient="split"),
    "wrapped.json": lambda path: FRAME.to_json(path, orient="table", index=False),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.parquet": FRAME.to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_table(tmp_path, name):
    WRITERS[name](tmp_path / name)
    data = bl.load_dataset(tmp_path / name)
    assert (data.inputs.tolist(), data.labels.tolist(), data.id_values[1]) == (INPUTS, [1, 0, 1, 0], "a2")


def test_excel_with_a_cover_sheet_and_a_title(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"About": ["Sales"]}).to_excel(book, sheet_name="Cover")
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=2)
        book.sheets["Data"]["A1"] = "Sales, 2024"
    data = bl.load_dataset(tmp_path / "a.xlsx")
    assert (data.inputs.tolist(), data.ids.tolist(), data.notes[0]) == (
        INPUTS,
        [4, 5, 6, 7],
        "Worksheet: 'Data'.",
    )


def test_excel_keeps_types_and_merged_cells_and_skips_hidden_worksheets(tmp_path):
    workbook, day = openpyxl.Workbook(), datetime.datetime(2024, 1, 2)
    for row in [["old", "label"], [1, "x"], [2, "y"]]:
        workbook.active.append(row)
    workbook.active.sheet_state, sheet = "hidden", workbook.create_sheet()
    sheet.append(["label", "price", "code", "mixed", "zip", "time", "paid"])
    for k in range(4):
        mixed, time = "n/a" if k == 3 else k + 1.125, day + datetime.timedelta(hours=12 * k)
        sheet.append([[7, None, 8, None][k], k + 1.125, f"{k},5", mixed, f"0{k % 2}", time, k > 1])
    for cells in ("A2:A3", "A4:A5"):
        sheet.merge_cells(cells)
    workbook.active = sheet
    workbook.save(tmp_path / "a.xlsx")
    data = bl.load_dataset(tmp_path / "a.xlsx")
    assert data.table.iloc[1].tolist() == [2.125, 1.5, 2.125, "01", 19724.5, "false"]
    assert data.to_frame()[["label", "paid"]].to_dict("list") == {"label": [7, 7, 8, 8], "paid": [0, 0, 1, 1]}


def test_json_keeps_its_types(load):
    records = [{"x": k + 1.125, "code": "1,2", "zip": f"0{k}", "label": k > 0} for k in range(2)]
    data = load(json.dumps(records), name="a.json")
    assert data.table.drop(columns="code").iloc[0].tolist() == [1.125, "00"]
    assert data.decode_labels([1, 0]).tolist() == [True, False]


def test_doccano_export(load, tmp_path):
    labels = [["sad"], [], ["glad"]]
    lines = [
        json.dumps({"id": k, "text": f"a b c {k}", "label": v, "Comments": []}) for k, v in enumerate(labels)
    ]
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.writestr("all.jsonl", "\n".join(lines))
    data = bl.load_dataset(tmp_path / "export.zip")
    assert (data.classes, data.labels.tolist(), data.texts) == (["glad", "sad"], [1, -1, 0], ["text"])
    assert "line 2 has the labels 'a', 'b'" in get_error(
        load, "\n".join(lines).replace('"label": []', '"label": ["a", "b"]'), name="a.jsonl"
    )
    with zipfile.ZipFile(tmp_path / "export.zip", "a") as archive:
        archive.writestr("admin.jsonl", "")
    assert "admin.jsonl" in get_error(bl.load_dataset, tmp_path / "export.zip")


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("/data/local-files/?d=my%20images/caf%C3%A9%20{}.png", "my images/café {}.png"),
        ("/data/upload/3/cb044c20-{}.png", "upload/3/cb044c20-{}.png"),
        ("/data/upload/3/cb044c20-{}.png", "images/cb044c20-{}.png"),
        ("/data/upload/3/cb044c20-{}.png", "originals/{}.png"),
    ],
)
def test_label_studio_image_paths_and_metadata(load, tmp_path, url, path):
    (tmp_path / path).parent.mkdir(parents=True)
    for k in range(2):
        Image.new("L", (4, 4), 9 * k).save(tmp_path / path.format(k))
    metadata = {"annotator": 1, "annotation_id": 1, "created_at": "2024-01-31T10:00:00Z", "lead_time": 2.5}
    tasks = [{"image": url.format(k), "id": k, "choice": "ab"[k]} | metadata for k in range(2)]
    data = load(json.dumps(tasks), "choice", "min.json")
    assert data.inputs[:, 0, 0, 0].tolist() == [0, 9] and data.table.empty


def test_label_studio_export(load):
    def make_task(number, *choices, cancelled=False):
        results = [[{"from_name": "mood", "value": {"choices": choice}}] for choice in choices]
        annotations = [{"result": result, "was_cancelled": cancelled} for result in results]
        return {
            "id": number,
            "data": {"text": f"text number {number} here", "mood": "sad"},
            "annotations": annotations,
        }

    tasks = [
        make_task(1, ["sad"], ["glad"]),
        make_task(2, ["sad"]),
        make_task(3),
        make_task(4, ["sad"], cancelled=True),
    ]
    data = load(json.dumps(tasks), None, "export.json")
    assert (data.classes, data.labels.tolist(), data.texts) == (["glad", "sad"], [0, 1, -1, -1], ["text"])
    assert "index 0 has the labels" in get_error(
        load, json.dumps([make_task(5, ["a", "b"])]), None, "export.json"
    )


def test_json_lines_are_numbered_and_may_be_nested(load):
    lines = '{"a": {"b": 1.5}, "label": 1}\n\n{"a": {"b": "2.5"}, "label": "x"}\n{"a": {"b": 4}}\n'
    data = load(lines, name="a.jsonl")
    assert (data.ids.tolist(), data.labels.tolist(), data.features) == ([1, 3, 4], [0, 1, -1], ["a.b"])
    assert "line 3" in get_error(load, lines.replace('"x"', "x"), name="a.jsonl")


def test_data_in_memory():
    assert bl.load_dataset(FRAME.set_index("id")).id_values[1] == "a2"
    assert bl.load_dataset(FRAME.astype({"city": "category", "label": "category"})).inputs.tolist() == INPUTS
    assert from_memory(FRAME[["city"]]).with_labels([2, None, 1, 2]).labels.tolist() == [1, -1, 0, 1]
    binned = bl.load_dataset(pd.DataFrame({"x": pd.cut([1, 3], [0, 2, 4]), "label": [True, False]}))
    assert (binned.features, binned.classes) == (["x=(0, 2]", "x=(2, 4]"], ["False", "True"])
    assert from_memory([None, "b"]).texts == ["text"]
    assert from_memory(np.eye(2)).labels.tolist() == [-1, -1]
    assert from_memory(FRAME[1:2], like=bl.load_dataset(FRAME)).inputs.tolist() == [[0.5, 980, 1]]


@pytest.mark.parametrize("dtype", ["int8", "float32", "category", "str", "object", "bool"])
@pytest.mark.parametrize("index_name", [None, "key"])
def test_to_frame_keeps_the_index_and_dtypes_of_a_dataframe(dtype, index_name):
    frame = pd.DataFrame(
        {0: np.float32([1, 2, 3]), 1: pd.Series([1, 0, 1]).astype(dtype), "note": list("abc")}
    )
    frame = frame.set_axis(pd.Index([7, 5, 9], name=index_name))
    data, expected = bl.load_dataset(frame, "1", ignore="note"), frame.copy()
    expected.iloc[0, 1] = frame.iloc[1, 1]
    pd.testing.assert_frame_equal(data.to_frame(np.array([0, 0, 1])), expected)
    pd.testing.assert_frame_equal(data.to_frame(), frame)
    assert data.decode_labels([0, 1]).dtype == frame[1].dtype and data.index.equals(frame.index)


def test_to_frame_types_the_columns_of_delimited_text_without_loss(load):
    frame = load(
        "id;n;x;size;ok;label\n007;1;1,5;1,5;TRUE;10\n008;2;;about 2;FALSE;2\n009;3;2;3;TRUE;\n"
    ).to_frame()
    assert frame.iloc[0].tolist() == ["007", 1, 1.5, "1,5", True, 10]
    assert [dtype.kind for dtype in frame.dtypes] == list("OifObi") and frame["label"].isna().tolist() == [
        0,
        0,
        1,
    ]


def test_options_that_a_built_in_set_would_ignore_are_rejected():
    assert "built in" in get_error(bl.load_dataset, "digits", unlabelled="3")


def test_a_hugging_face_dataset():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=["b", "a"])})
    images = [Image.new("L", (9, 9), grey) for grey in (0, 10, 20, 30)]
    hub = datasets.Dataset.from_dict({"image": images, "label": [0, 1, -1, 0]}, features).select([2, 1, 0])
    data = bl.load_dataset(datasets.DatasetDict(test=hub.select([0]), train=hub))
    assert (data.classes, data.labels.tolist()) == (["a", "b"], [-1, 0, 1])
    assert data.inputs[:, 0, 0, 0].tolist() == [20, 10, 0]


@pytest.mark.parametrize(
    ("name", "label", "example_count", "class_count"),
    [
        ("tables/stroke.csv", "stroke", 5110, 2),
        ("tables/german-credit.csv", "default", 1000, 2),
        ("tables/wine-quality.csv", "quality", 4898, 7),
        ("tables/heart.csv", None, 303, 2),
        ("tables/adult.csv.gz", "last", 16281, 2),
        ("tables/ecoli.csv", 8, 336, 8),
        ("tables/raisin.xlsx", None, 900, 2),
        ("text/banking77-train.csv.gz", "category", 10003, 77),
        ("text/banking77-test.csv.gz", "category", 3080, 77),
        ("text/noisy-ag-news-train.parquet", None, 10000, 4),
        ("text/noisy-ag-news-test.parquet", None, 3000, 4),
    ],
)
def test_tables_as_published(name, label, example_count, class_count):
    data = bl.load_dataset(find_data(name) or pytest.skip("needs BANDITLIB_DATA"), label)
    assert (len(data), len(data.classes)) == (example_count, class_count)
    assert set(data.raw_table.column_names) - set(data.table) <= {"id"}
    assert data.texts == ["text"] * name.startswith("text")


def test_a_column_of_order_numbers_is_no_feature(load):
    data = load("Order no.,x,label\n907,1,a\n12,5,b\n")
    assert (data.features, data.id_values.tolist()) == (["x"], ["907", "12"])


def test_compressed_text(load):
    assert load(gzip.compress(CLEAN.encode()), name="data.CSV.gz").inputs.tolist() == INPUTS


@pytest.mark.parametrize(
    "name", ["data.npz", "data.parquet", "data.csv.gz", "data.bz2", "data.xlsx", "data.pkl"]
)
def test_a_file_of_another_format_is_rejected(load, name):
    assert name in get_error(load, b"PK\x03\x04\xff not this", name=name)


def test_a_compressed_file_over_the_limit_is_rejected_before_it_fills_memory(load, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 2**26)
    monkeypatch.setattr(delimited, "_UNCHECKED_MIB", 1)
    content = gzip.compress(bytes(2**20)) * 65
    tracemalloc.start()
    message, peak = get_error(load, content, name="a.csv.gz"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "bytes of text" in message and peak < 2**24


def test_input_over_a_limit_is_rejected(load, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(limits.MAX_TEXT_BYTES + 1)
    assert "2,147,483,648 bytes of text" in get_error(bl.load_dataset, tmp_path / "huge.csv")
    np.savez(tmp_path / "a.npz", x=np.ones((2, 500), np.int8), y=[0, 1])
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 3999)
    assert "of decoded inputs" in get_error(bl.load_dataset, tmp_path / "a.npz")
    monkeypatch.setattr(limits, "MAX_EXAMPLES", 3)
    assert "limit of 3 examples" in get_error(load, CLEAN)


def test_a_small_file_takes_little_memory(load):
    tracemalloc.start()
    load(CLEAN)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**26


@pytest.fixture
def photos(tmp_path):
    upright = Image.new("RGB", (40, 20), "black")
    upright.paste("white", (0, 0, 20, 20))
    exif = Image.Exif()
    exif[0x0112] = 6
    files = {
        "cat/clear.PNG": encode_image(Image.new("RGBA", (5, 90), (255, 0, 0, 0))),
        "cat/grey.JPG": encode_image(Image.new("L", (300, 200), 128), "JPEG"),
        "dog/deep/16 bit.tif": encode_image(
            Image.fromarray(np.tile(np.uint16([300, 900]).repeat(16), (32, 1))), "TIFF"
        ),
        "dog/turned.jpeg": encode_image(upright, "JPEG", exif=exif),
        "dog/Thumbs.db": b"x",
        "dog/._turned.jpeg": b"x",
        ".DS_Store": b"x",
        ".ipynb_checkpoints/a.png": b"x",
    }
    for name, content in files.items():
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(content)
    return tmp_path / "photos"


def test_a_directory_of_mixed_images(photos):
    data = bl.load_dataset(photos)
    assert (data.inputs.shape, data.inputs.dtype) == ((4, 32, 32, 3), np.uint8)
    assert data.ids.tolist() == ["cat/clear.PNG", "cat/grey.JPG", "dog/deep/16 bit.tif", "dog/turned.jpeg"]
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [0, 0, 1, 1])
    assert np.all(data.inputs[0] == 255) and np.all(data.inputs[1] == 128)
    assert data.inputs[2, 0, [0, -1], 0].tolist() == [0, 255]
    assert data.inputs[3, 2].min() > 240 and data.inputs[3, -2].max() < 15
    assert data.pictures.open(1).size == (300, 200)
    assert "'dog/Thumbs.db'" in data.notes[0]


def load_images(directory, images, suffix):
    for index, pixels in enumerate(images):
        (directory / "ab"[index > 0]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(directory / "ab"[index > 0] / f"{index}{suffix}")
    return bl.load_dataset(directory)


def test_transparent_images_keep_light_and_dark_content(tmp_path):
    images = np.uint8([255, 0, 128])[:, None, None, None] + np.zeros((3, 32, 32, 4), np.uint8)
    images[:, :16, :, 3], images[:, 16:, :, 3] = 0, 255
    assert load_images(tmp_path, images, ".png").inputs[:, [0, -1], 0, 0].tolist() == [
        [128, 255],
        [255, 0],
        [255, 128],
    ]


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_images_of_high_depth_share_one_scale(tmp_path, dtype):
    images = np.array([0, 1000, 4000])[:, None, None] + np.tile(np.repeat([0, 1100], 16), (32, 1))
    images = images.astype(dtype)
    images[:, 31, 31] = np.nan if dtype == np.float32 else 0
    data = load_images(tmp_path, images, ".tif")
    assert data.inputs[:, 0, [0, -1], 0].tolist() == [[0, 55], [50, 105], [200, 255]]
    assert data.pictures.open(1).getpixel((0, 0)) == (50, 50, 50)


def test_a_symbolic_link_to_an_ancestor_repeats_no_image(photos):
    (photos / "cat/again").symlink_to(photos / "cat")
    assert len(bl.load_dataset(photos)) == 4


def test_all_corrupt_images_are_named_at_once(photos):
    (photos / "cat/empty.jpg").touch()
    (photos / "dog/cut.jpg").write_bytes(encode_image(Image.effect_noise((64, 64), 50), "JPEG")[:900])
    message = get_error(bl.load_dataset, photos)
    assert "'cat/empty.jpg' (unknown format), 'dog/cut.jpg' (image file is truncated" in message


@pytest.mark.parametrize(
    ("directories", "read"),
    [
        ("training_set/a training_set/b test_set/a", "training_set/a training_set/b"),
        (
            "seg_train/seg_train/a seg_train/seg_train/b seg_test/a seg_pred",
            "seg_train/seg_train/a seg_train/seg_train/b",
        ),
        ("all/images/a all/images/b", "all/images/a all/images/b"),
        ("car/old train/old train/new", "car/old train/new train/old"),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, directories, read):
    for directory in directories.split():
        (tmp_path / directory).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / directory / "1.png")
    data = bl.load_dataset(tmp_path)
    assert data.ids.tolist() == [f"{directory}/1.png" for directory in read.split()]
    assert data.classes == (["car", "train"] if "car" in read else ["a", "b"])


def test_a_table_of_image_paths(photos, load):
    table = "file,age,label\ncat/grey.JPG,1.5,a\ndog\\turned.jpeg,2.5,b\n"
    data = load(table)
    assert (data.pictures.open(1).size, data.id_values[0], data.numbers) == (
        (20, 40),
        "cat/grey.JPG",
        ["age"],
    )
    assert "'x.png' (not found), 'y.png' (not found)" in get_error(load, table + "x.png,1,a\ny.png,1,a\n")
    images = [{"bytes": None, "path": "cat/grey.JPG"}, {"bytes": None, "path": "dog/turned.jpeg"}]
    pq.write_table(pa.table({"image": images, "label": [0, 1]}), photos / "a.parquet")
    assert np.array_equal(bl.load_dataset(photos / "a.parquet").inputs, data.inputs)


@pytest.mark.parametrize("name", ["imdb-{}.parquet", "partial-{}/0000.parquet", "{}/a/0.parquet"])
def test_only_the_training_shards_are_read(tmp_path, name):
    for split in ("train", "test", "unsupervised"):
        (path := tmp_path / name.format(split)).parent.mkdir(parents=True, exist_ok=True)
        FRAME.to_parquet(path)
    assert len(bl.load_dataset(tmp_path)) == len(FRAME)


def make_hub_table(labels):
    images = [
        {"bytes": encode_image(Image.new("L", (9 + i, 9), 10 * i)), "path": f"{i}.png"}
        for i in range(len(labels))
    ]
    features = {"label": {"names": ["cat", "dog", "unused"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"image": images, "label": labels}, metadata=metadata)


def test_parquet_shards_from_the_hub(tmp_path):
    table = make_hub_table([1, 0, 1, 0, 0])
    pq.write_table(table[:3], tmp_path / "train-00000.parquet", row_group_size=2)
    pq.write_table(table[3:], tmp_path / "train-00001.parquet")
    pq.write_table(table, tmp_path / "test-00000.parquet")
    data = bl.load_dataset(tmp_path)
    assert (data.classes, data.labels.tolist()) == (["cat", "dog"], [1, 0, 1, 0, 0])
    assert data.inputs[:, 0, 0, 0].tolist() == [0, 10, 20, 30, 40]
    assert [data.pictures.open(i).width for i in range(5)] == [9, 10, 11, 12, 13]
    assert data.pictures.names[4] == "4.png"


def test_hub_configurations_with_different_class_names_are_not_joined(tmp_path):
    for name, classes in {"a": ["cat", "dog"], "b": ["dog", "eel"]}.items():
        metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": classes}}}})}
        pq.write_table(
            pa.table({"x": [1.5, 2.5], "label": [0, 1]}, metadata=metadata), tmp_path / f"{name}.parquet"
        )
    assert "different class names" in get_error(bl.load_dataset, tmp_path)
    assert bl.load_dataset(tmp_path / "b.parquet").classes == ["dog", "eel"]


def test_parquet_partitions_are_columns_and_delta_logs_are_not_data(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["label", "city"])
    (tmp_path / "_delta_log").mkdir()
    pq.write_table(pa.table({"add": ["a"]}), tmp_path / "_delta_log/0.checkpoint.parquet")
    frame = bl.load_dataset(tmp_path).to_frame().sort_values("id")
    assert frame.to_dict("list") == FRAME.to_dict("list")
    (tmp_path / "_delta_log/1.json").write_text('{"remove": {"path": "label=good/a.parquet"}}')
    assert "earlier versions" in get_error(bl.load_dataset, tmp_path)


def test_parquet_shards_may_differ_in_their_types_and_columns(tmp_path):
    FRAME.assign(price=1).drop(columns="city").to_parquet(tmp_path / "0.parquet")
    FRAME.to_parquet(tmp_path / "1.parquet")
    assert bl.load_dataset(tmp_path).table.iloc[4].tolist() == [1.25, 1234.5, "Zürich"]


def test_string_views_are_read_and_audio_is_not_an_image(tmp_path):
    audio = [{"bytes": b"RIFF....WAVEfmt ", "path": path} for path in ("a.wav", None)]
    views = {name: pa.array(["a", "b"], pa.string_view()) for name in ("shop", "label")}
    pq.write_table(pa.table({"audio": audio, **views}), tmp_path / "a.parquet")
    data = bl.load_dataset(tmp_path / "a.parquet")
    assert (data.pictures, data.categories, data.classes) == (None, ["shop"], ["a", "b"])


def test_the_hubs_minus_one_is_no_label(tmp_path):
    pq.write_table(make_hub_table([1, 0, -1]), tmp_path / "a.parquet")
    assert bl.load_dataset(tmp_path / "a.parquet").labels.tolist() == [1, 0, -1]


def test_a_parquet_table_keeps_its_types(tmp_path):
    columns = {
        "count": [1, None, 3],
        "zip": ["01", "02", "01"],
        "paid": [True, False, True],
        "day": np.array(["1970-01-02", "1970-01-03", "1970-01-05"], "datetime64[ns]"),
        "vector": [[0.5, 1.0], [2.0, 3.0], [4.0, 5.0]],
        "tags": [["a"], [], None],
        "label": pa.array(["b", "a", "b"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    data = bl.load_dataset(tmp_path / "a.parquet")
    assert data.inputs[1].tolist() == [2, 1, 0, 1, 1, 0, 2, 2, 3]
    assert data.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("shape", "read"),
    [((5,), (5,)), ((), (1,)), ((50, 3), (150,)), ((28, 28), (32, 32, 3)), ((3, 32, 32), (32, 32, 3))],
)
def test_npz(tmp_path, shape, read):
    np.savez(
        tmp_path / "a.npz", X=np.random.default_rng(0).random((3, *shape)), y=[[7], [-2], [7]], other=[1]
    )
    data = bl.load_dataset(tmp_path / "a.npz")
    assert data.inputs.shape == (3, *read)
    assert (data.classes, data.labels.tolist()) == (["-2", "7"], [1, 0, 1])


def test_npz_pairs_labels_with_their_split(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=[[1], [2]], y_test=[0, 1], x_train=[[3], [4]], y_train=["a", "b"])
    assert bl.load_dataset(tmp_path / "a.npz", "y_train").inputs.tolist() == [[3], [4]]


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.array([{}, {}]), "allow_pickle=False"),
        (np.ones((3, 2)), "shape (3, 2)"),
        ([[1], [np.nan]], "index 1 has"),
    ],
)
def test_bad_npz(tmp_path, x, cause):
    np.savez(tmp_path / "a.npz", x=x, y=[0, 1])
    assert cause in get_error(bl.load_dataset, tmp_path / "a.npz")


def test_libsvm(load, monkeypatch):
    text = b"# a comment\n+1 1:0.5 9:2\r\n\n-1 9:3 # why\n1\n"
    data = load(bz2.compress(text), None, "a1a.t.bz2")
    assert data.inputs.tolist() == [[0.5, 2], [0, 3], [0, 0]]
    assert (data.classes, data.ids.tolist()) == (["-1", "+1"], [2, 4, 5])
    assert "line 4 is not LIBSVM" in get_error(load, text.replace(b"9:3", b"9:x"), None, "a")
    monkeypatch.setattr(arrays, "MAX_SPARSE_FEATURES", 1)
    assert load(text, None, "a").inputs.tolist() == [[2], [3], [0]]


def test_real_libsvm():
    path = find_data("libsvm/mushrooms.bz2") or pytest.skip("needs BANDITLIB_DATA")
    assert bl.load_dataset(path).inputs.shape == (8124, 112)


def test_cifar10(tmp_path, monkeypatch):
    (tmp_path / "cifar10").mkdir()
    images = [{"bytes": encode_image(Image.new("RGB", (32, 32), "red")), "path": None}] * 2
    for split in ("train", "test"):
        pq.write_table(pa.table({"img": images, "label": [6, 3]}), tmp_path / "cifar10" / f"{split}.parquet")
    monkeypatch.setenv("BANDITLIB_DATA", str(tmp_path))
    data = bl.load_dataset("cifar10")
    assert (data.inputs.shape, data.classes, data.labels.tolist()) == (
        (2, 32, 32, 3),
        ["cat", "frog"],
        [1, 0],
    )


def test_loading_does_not_import_torch():
    code = (
        "import sys, banditlib as bl; print(bl.load_dataset('digits').inputs.shape, 'torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output == "(1797, 64) False\n"


@pytest.mark.parametrize("data", [None, [[1, "x"], 3], [[1, "x"], [3]], [[1, "x"], "3y"]])
def test_json_rows_must_fit_their_columns(load, data):
    content = json.dumps({"columns": ["a", "label"], "data": data})
    assert 'a value for all 2 "columns"' in get_error(load, content, name="split.json")

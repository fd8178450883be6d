import csv
import gzip
import io
import json
import pickle
import random
import tracemalloc
from itertools import islice

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_patch.data.sources import batches, csv_files, json_files
from megatron_patch.data.sources.inputs import open_sources
from megatron_patch.data.sources.row import RowError
from megatron_patch.data.sources.tables import table_rows
from megatron_patch.errors import UserError
from tests.data.shards.sharding import add_pictures, read_records, read_rejections, records_of, shard_files, spell

ROWS = [{"question": "Où?", "answer": "007"}, {"question": "NA", "answer": "2.50"}]
CLEAN = "question,answer\nOù?,007\nNA,2.50\n"


def write(path, content):
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def contents(path, named=frozenset()):
    """Each row's fields, or the cause of its rejection."""
    return [row.content.cause if isinstance(row.content, RowError) else row.content for row in table_rows(path, named)]


@pytest.mark.parametrize("name", ["a.csv", "a.TSV.gz"])
@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", separator) for separator in (",", ";", "\t", "|", ", ", " | ")),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
        CLEAN.replace("question,answer", " Question ,ANSWER "),
        CLEAN.replace("\n", "\n\n,\n  \n"),
        CLEAN.replace("\n", ",,\n"),
        "question,answer\nOù?,007,\nNA,2.50,\n",
        '"question"\t"answer"\n"Où?"\t"007"\n"NA"\t"2.50"\n',
        "Text\n" + CLEAN,
        "My rows,\nExported by,Ann\n,\n" + CLEAN,
        "# columns: id,question,answer\n" + CLEAN,
        "# " + CLEAN.replace("NA", "# question,answer\nNA"),
        "Text, with pictures\n\n" + CLEAN,
        "question,answer\nOù?,007\n\ufeffAnswer,Question\n2.50,NA\n",
    ],
)
def test_a_table_as_people_save_it(tmp_path, name, text):
    assert contents(write(tmp_path / name, text)) == ROWS


def test_a_table_gives_the_samples_of_json_lines(tmp_path):
    add_pictures(tmp_path)
    path = write(tmp_path / "a.csv", ',file_name,text\r\n0,a.png,"One, ""red""\r\n\r\nbox."\r\n1,b.png,null\r\n2,c\r\n')
    out, report = shard_files(tmp_path, path, max_rejected=1)
    rows = [{"file_name": "a.png", "text": 'One, "red"\n\nbox.'}, {"file_name": "b.png", "text": "null"}]
    assert list(map(spell, read_records(out))) == list(map(spell, records_of(tmp_path, *rows)))
    assert (report.read, [(r["row"], r["line"]) for r in read_rejections(out)]) == (3, [(3, 6)])


CELLS = st.text(' a,;\t|"\n', max_size=6).map(lambda text: text + "x")


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_csv_writes_is_never_misread(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("question", "answer"), *rows])
    found = contents(write(tmp_path_factory.getbasetemp() / "a.csv", text.getvalue()))
    read = [tuple(row.values()) for row in found if row != "stray quote"]
    assert read == rows or (set(read) < set(rows) and "stray quote" in found and "\n" in "".join(map("".join, rows)))


@pytest.mark.parametrize(
    ("separator", "lines", "expected"),
    [
        (",", b"Q,", [{"question": "Q", "answer": ""}]),
        (",", b'Q, 5" nail ', [{"question": "Q", "answer": ' 5" nail '}]),
        (",", b'Q,"Yes\nso, no"', [{"question": "Q", "answer": "Yes\nso, no"}]),
        (",", b"Q," + b"x" * 200_000, [{"question": "Q", "answer": "x" * 200_000}]),
        (",", b"Q," + b"x" * 400_000, ["row too large"]),
        (",", b"Q", ["wrong number of cells"]),
        (",", b"Q,R,", ["wrong number of cells"]),
        (",", b"Q,caf\xe9", ["not UTF-8"]),
        (",", b"Total,12.5", ["totals row"]),
        (",", b'Q,"Hi" he said', ["stray quote"]),
        (",", b'Q,"Hi\nR,B\nS,5"', ["stray quote"] * 3),
        ("\t", b'Q\t"Hi" he said', [{"question": "Q", "answer": '"Hi" he said'}]),
        ("\t", b'Q\t"""Hi"" he said"', [{"question": "Q", "answer": '"Hi" he said'}]),
        ("\t", b'Q\t"EXIT"', ["stray quote"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_odd_row_leaves_the_others_alone(tmp_path, monkeypatch, separator, lines, expected):
    for module in (csv_files, json_files):
        monkeypatch.setattr(module, "MAX_ROW_SIZE", 300_000)
    clean = CLEAN.replace(",", separator).encode()
    assert contents(write(tmp_path / "a.csv", clean + lines + b"\n" + clean)) == [*ROWS, *expected, *ROWS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "Save the file as UTF-8"),
        ("a.png,A box\nb.png,An oval\n", "line 1: no header"),
        ("Why?,So\n" + CLEAN, "line 2: unclear header"),
        ("word,kind\ncat,text\ndog,sound\n", "line 2: unclear header"),
        (CLEAN + 'Q,"open\nR,B\n', "line 4: a quote opens"),
        (CLEAN + 'Q,"open\nR,B\nS,"C, D"\n', "line 4: a quote opens"),
        ("Birds;;\n\nFoo;Bar;Baz\na.png;text;\nb.png;c, d;\n", r"unknown dialect.*bar.*baz.*foo"),
        ("question,answer,Answer\nQ,A,B\n", "`answer` is given twice"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ambiguous_table_gets_a_message(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        shard_files(tmp_path, write(tmp_path / "a.csv", content))


def test_a_wider_header_below_hides_no_rows(tmp_path):
    path = write(tmp_path / "a.csv", CLEAN + "id,question,answer\n1,Q,A\n")
    assert contents(path) == [*ROWS, *["wrong number of cells"] * 2]


def test_named_columns_show_the_header(tmp_path):
    assert contents(write(tmp_path / "a.csv", "By,Ann\n\nAsk,Say\nQ,A\n"), {"ask"}) == [{"ask": "Q", "say": "A"}]


def write_table(path, table, rows=None, compression=None, **options):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(table, path, rows, compression=compression or "snappy", **options)
    else:
        new = pyarrow.ipc.new_file if path.stem == "file" else pyarrow.ipc.new_stream
        with new(path, table.schema, options=pyarrow.ipc.IpcWriteOptions(compression=compression)) as writer:
            writer.write_table(table, rows)
    return path


BINARY = pytest.mark.parametrize("name", ["a.parquet", "file.arrow", "stream.arrow"])
LABEL = {"_type": "ClassLabel", "names": ["no", "yes"]}


@BINARY
def test_values_mean_what_their_author_wrote_at_any_depth(tmp_path, name):
    def nested(values, kind=None):
        return pyarrow.StructArray.from_arrays(
            [pyarrow.LargeListArray.from_arrays([0, 2], pyarrow.array(values, kind))], ["v"]
        )

    cases = {
        "json": (nested(['"Red."', '{"a": [null]}'], pyarrow.json_()), ["Red.", {"a": [None]}]),
        "plain_json": (nested(["[1]", None]), [[1], None]),
        "label": (nested([1, -1]), ["yes", None]),
        "sequence": (nested([0, 1]), ["no", "yes"]),
        "float": (nested([0.1, None], pyarrow.float32()), [0.1, None]),
        "dictionary": (nested(["b", None], pyarrow.dictionary(pyarrow.int8(), pyarrow.string())), ["b", None]),
        "view": (nested(["a" * 20, ""], pyarrow.string_view()), ["a" * 20, ""]),
        "map": (nested([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.int8())), [{"a": 1}, {}]),
        "pair": (nested([[1, 2], [3, 4]], pyarrow.list_(pyarrow.int8(), 2)), [[1, 2], [3, 4]]),
        "padded": (nested([{"a": 1, "c": None}, {"b": 2, "c": None}]), [{"a": 1, "c": None}, {"b": 2, "c": None}]),
        "time": (nested([1, None], pyarrow.timestamp("ns")), ["1970-01-01 00:00:00.000000001", None]),
    }
    features = {
        "plain_json": {"v": [{"_type": "Json"}]},
        "label": {"v": {"_type": "LargeList", "feature": LABEL}},
        "sequence": {"_type": "Sequence", "feature": {"v": LABEL}},
    }
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({column: array for column, (array, _) in cases.items()}, metadata=described)
    expected = {column: {"v": values} for column, (_, values) in cases.items()}
    assert contents(write_table(tmp_path / name, table)) == [expected]


@BINARY
def test_a_bad_json_value_costs_only_its_row(tmp_path, name):
    answers = pyarrow.array(["2.50", "{", '"Red."'], pyarrow.json_())
    path = write_table(tmp_path / name, pyarrow.table({"question": ["Q"] * 3, "answer": answers}))
    out, report = shard_files(tmp_path, path, max_rejected=1)
    assert [record.answers for record in read_records(out)] == [("2.50",), ("Red.",)]
    assert report.causes == {"invalid JSON": 1}


@BINARY
def test_a_pickled_type_is_not_loaded(tmp_path, name):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    marks = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": pickle.dumps(Touch())}
    table = pyarrow.table([["A"]], pyarrow.schema([pyarrow.field("text", pyarrow.string(), metadata=marks)]))
    assert contents(write_table(tmp_path / name, table)) == [{"text": "A"}]
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def pool():
    """Its peak is that of the test alone."""
    before = pyarrow.default_memory_pool()
    POOLS.append(pyarrow.proxy_memory_pool(before))
    pyarrow.set_memory_pool(POOLS[-1])
    yield POOLS[-1]
    pyarrow.set_memory_pool(before)


POOLS = []  # a pool must outlive its buffers


@pytest.mark.parametrize(
    ("name", "options", "lost"),
    [
        ("a.parquet", {"compression": "zstd"}, range(100, 200)),
        ("a.parquet", {"data_page_version": "2.0"}, range(100, 200)),
        ("a.parquet", {"use_dictionary": False, "write_batch_size": 10, "data_page_size": 1}, range(150, 200)),
        ("file.arrow", {"compression": "zstd"}, range(100, 200)),
        ("stream.arrow", {"compression": "lz4"}, range(100, 200)),
        ("stream.arrow", {}, [150]),
    ],
)
def test_an_outsized_row_is_not_unpacked(tmp_path, monkeypatch, request, name, options, lost):
    monkeypatch.setattr(batches, "MAX_ROW_SIZE", 2**20)
    monkeypatch.setattr(batches, "MAX_INFLATED", 2**21)
    texts = ["x" * 2**24 if row == 150 else str(row) for row in range(300)]
    path = write_table(tmp_path / name, pyarrow.table({"text": texts}), 100, **options)
    pool = request.getfixturevalue("pool")
    tracemalloc.start()
    found, peak = contents(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == ["row too large" if row in lost else {"text": str(row)} for row in range(300)]
    assert peak + pool.max_memory() < 2**22


@BINARY
def test_a_large_block_of_ordinary_images_is_read(tmp_path, monkeypatch, name):
    monkeypatch.setattr(batches, "MAX_ROW_SIZE", 10_000)
    monkeypatch.setattr(batches, "MAX_INFLATED", 20_000)
    rows = [{"image": {"bytes": random.Random(seed).randbytes(5000)}} for seed in range(50)]
    assert contents(write_table(tmp_path / name, pyarrow.Table.from_pylist(rows), compression="zstd")) == rows


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.json", "a.json.gz", "a.jsonl", "a.parquet", "file.arrow"])
def test_the_first_rows_tell_how_many_there_are(tmp_path, name):
    rows = [{"question": f"{random.Random(row % 2000).random():.15f}", "answer": f"{row:06}"} for row in range(10_000)]
    path = tmp_path / name
    if ".csv" in name:
        write(path, "question,answer\n" + "".join(",".join(row.values()) + "\n" for row in rows))
    elif ".json" in name:
        write(path, "\n".join(map(json.dumps, rows)) if name == "a.jsonl" else json.dumps(rows))
    else:
        write_table(path, pyarrow.Table.from_pylist(rows))
    *_, last = islice(open_sources([path])[0].rows, 1000)
    assert 1000 / last.progress == pytest.approx(len(rows), rel=0.1)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.arrow"])
def test_nothing_is_opened_before_the_first_row(tmp_path, name):
    rows = table_rows(tmp_path / name, set())
    with pytest.raises(UserError, match="Cannot read"):
        next(rows)

import csv
import io
import os
import unicodedata
import warnings

import pandas as pd
import pytest

from tests.packing.table_sources import write_and_read_table

NFD = unicodedata.normalize("NFD", "é")
TABLES_BY_DIALECT = {
    "plain": b"a/1.jpg,dog\nb/\xc3\xa9.jpg,cat\n",
    "excel": b"\xef\xbb\xbfPath;Label\r\na\\1.jpg;dog\r\n;\r\n\r\nb\\\xc3\xa9.jpg;cat\r\n",
    "excel's hint": 'sep=;\r\nfile;class\r\n"a/1.jpg"; dog\r\nb/é.jpg;cat',
    "utf-16": "label\tpath\ndog\ta/1.jpg\ncat\tb/é.jpg\n".encode("utf-16"),
    "pandas": ",image_path,width,label\n0,a/1.jpg,5,dog\n1,./b/é.jpg,6,cat\n",
    "pandas twice": ",Unnamed: 0,file,breed\n0,0,a/1.jpg,dog\n1,1,b/é.jpg,cat\n",
    "pandas unnamed columns": "0,1\na/1.jpg,dog\nb/é.jpg,cat\n",
    "r": '"file" "breed"\n"1" "a/1.jpg" "dog"\n"2" "b/é.jpg" "cat"\n',
    "a caption": "My images\n\npath,label\na/1.jpg,dog\nb/é.jpg,cat\n",
    "dotted column names": "train.csv\nimage.file,Roi.X1,class.id\na/1.jpg,1,dog\nb/é.jpg,2,cat\n",
    "a column name with an extension": "image.jpg,label\na/1.jpg,dog\nb/é.jpg,cat\n",
    "a row of units": "id,width,breed\n,px,\na/1,5,dog\nb/é,6,cat\n",
    "a caption and no header": "My images,\na/1.jpg,dog\nb/é.jpg,cat\n",
    "no extensions": "id,breed\na/1,dog\nb/é,cat\n",
    "no directories": "image_id,width,dx\n1,5,dog\né,6,cat\n",
    "spaces": "a/1.jpg  dog\nb/é.jpg cat \n",
    "the label first": "dog a/1.jpg\ncat b/é.jpg\n",
    "json lines": '{"file_name": "a/1.jpg", "id": 4, "label": ["dog"]}\n\n'
    '{"label": "cat", "file_name": "b/\\u00e9.jpg"}\n',
    "json": '[{"image": "a/1.jpg", "kind": "dog"},\n {"image": "b/é.jpg", "kind": "cat"}]',
    "json lines with comments": '# by Anna\n{"file": "a/1.jpg", "label": "dog"} // checked\n# cats\n'
    '{"file": "b/é.jpg", "label": "cat"},\n',
    "jq": '{\n  "file": "a/1.jpg",\n  "label": "dog"\n}\n{\n  "file": "b/é.jpg",\n  "label": "cat"\n}\n',
    "numpy's header": "# path label\na/1.jpg dog\nb/é.jpg cat\n",
    "spaces and a third column": "file label colour\na/1.jpg dog black\nb/é.jpg cat white\n",
    "r with an id": '"file" "id" "label"\n"1" "a/1.jpg" 7 "dog"\n"2" "b/é.jpg" 8 "cat"\n',
    "trailing commas": "pic,label,note\na/1.jpg,dog,big,\nb/é.jpg,cat,small,\n",
    "an unnamed comment column": "file,label,\na/1.jpg,dog,blurred\nb/é.jpg,cat,\n",
    "a row of totals": "file,label,width\na/1.jpg,dog,5\nb/é.jpg,cat,6\nTotal,2,11\n",
    "r with no row names": '"file" "breed" "split"\n"a/1.jpg" "dog" "train"\n"b/é.jpg" "cat" "train"\n',
    "a caption like a header": "Labels, 2024\nDatei,Rasse\na/1.jpg,dog\nb/é.jpg,cat\n",
    "decomposed": f"a/1.jpg,dog\nb/{NFD}.jpg,cat\n",
}


@pytest.mark.parametrize("dialect", TABLES_BY_DIALECT)
def test_every_dialect_gives_the_same_paths_and_labels(tmp_path, dialect):
    with warnings.catch_warnings(action="error"):
        source = write_and_read_table(tmp_path, TABLES_BY_DIALECT[dialect], ["a/1.jpg", "b/é.jpg"])
    assert source.get_relative_names() == ["a/1.jpg", "b/é.jpg"]
    assert (source.labels, source.class_to_idx) == ([1, 0], {"cat": 0, "dog": 1})


def test_integer_labels_are_preserved(tmp_path):
    assert write_and_read_table(tmp_path, b"a.jpg,1.0e+01\nb.jpg,2.0\nc.jpg,-1\n").labels == [10, 2, -1]


def test_spaces_in_paths_and_labels(tmp_path):
    source = write_and_read_table(
        tmp_path, "my dog.jpg golden retriever\nb.jpg pug\n", ["my dog.jpg", "b.jpg"]
    )
    assert source.get_relative_names() == ["my dog.jpg", "b.jpg"] and list(source.class_to_idx) == [
        "golden retriever",
        "pug",
    ]


@pytest.mark.parametrize("header", ["", "id,label\n"])
@pytest.mark.parametrize("label", ["1", "7"])
def test_row_with_missing_file_is_not_parsed_as_header(tmp_path, header, label):
    assert write_and_read_table(tmp_path, f"{header}lost,{label}\na,0\nb,1\n").labels == [int(label), 0, 1]


def test_numbered_images_are_not_confused_with_numbered_labels(tmp_path):
    rows = "".join(f"{number},{9 - number},{number % 2}\n" for number in range(10))
    source = write_and_read_table(
        tmp_path, f",id,label\n{rows}", [f"train/{number}.png" for number in range(10)]
    )
    assert source.get_relative_names()[0] == "train/9.png" and source.labels == [0, 1] * 5


def test_image_directory_is_inferred_or_set_by_option(tmp_path):
    files = [
        f"{directory}/{name}.jpg" for directory in ("train_images", "train_masks", "test") for name in "ab"
    ]
    table = "id,label\na,1\nb,0\n"
    assert (
        write_and_read_table(tmp_path, table, files, "train.csv").get_relative_names()[0]
        == "train_images/a.jpg"
    )
    with pytest.raises(ValueError, match=r"test/, train_images/, train_masks/\. Pass --images"):
        write_and_read_table(tmp_path, table, files)
    for images in ("test", tmp_path / "test"):
        assert write_and_read_table(tmp_path, table, files, images=images).paths[0] == os.path.join(
            tmp_path, "test/a.jpg"
        )
    with pytest.raises(FileNotFoundError, match="--images"):
        write_and_read_table(tmp_path, table, files, images="nowhere")


@pytest.mark.parametrize(("path", "label"), [("Right", "AGE"), (1, 3), ("1", "3")])
def test_columns_are_selected_by_name_or_index(tmp_path, path, label):
    table = "left,right,sex,age\na.jpg,b.jpg,0,31\nb.jpg,c.jpg,1,45\n"
    source = write_and_read_table(tmp_path, table, path_column=path, label_column=label)
    assert (source.get_relative_names(), source.labels) == (["b.jpg", "c.jpg"], [31, 45])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a.jpg,1\nb.jpg,\n", "line 2: expected a path and a label"),
        ("a.jpg,1\nb.jpg,tiger, shark\n", "line 2: the row has 3 cells, but line 1 has 2"),
        ("a.jpg,\nb.jpg,1\n", "line 1: expected a path and a label"),
        ("id,path,species\n7,a.jpg,\n8,b.jpg,dog\n", "line 2: expected a path and a label"),
        ('{"file": "a.jpg", "label": 1}\n{"file": "b.jpg", "label": null}', "line 2: expected a path"),
        ('{"file": "a.jpg", "label": 1}\n{"file": ', "line 2: invalid JSON"),
        ('Labels\n{"file": "a.jpg", "label": 1}\n{"file": "b.jpg", "label": 0}', "line 1: invalid JSON"),
        ('[{"file": "a.jpg", "label": 1},\n{"file": "b.jpg", "label": 0},', "is truncated"),
        ('{"a.jpg": "cat", "b.jpg": "dog"}', "one JSON object"),
        ("file,note,label\na.jpg,big, brown,cat\nb.jpg,small,dog\n", "line 2: the row has 4 cells.*quotes"),
        ("pic,label\na.jpg,Smith, Jo\nb.jpg,Smith, Al\n", "line 2: the row has 3 cells"),
        ("pic,label,note\na.jpg,cat,dog,x\nb.jpg,cat,dog,x\nc.jpg,cat,x\n", "line 2: the row has 4 cells"),
        ("file,label,note\na.jpg,crane, bird,\nb.jpg,hen,\n", "line 2: the row has 4 cells"),
        ("a.jpg,crane,bird\nb.jpg,hen\n", "line 1: the row has 3 cells, but line 2 has 2"),
        ("file label age\na.jpg sea lion 3\nb.jpg cat 4\nc.jpg dog 5\n", "line 2: the row has 4 cells"),
        ('path,label\n"a.jpg,1\nb.jpg,0\n', "unmatched quote"),
        ("path,label\nC:\\data\\a.jpg,1\n", "absolute.*Make them relative to the table.$"),
        ("url,label\nhttps://example.org/a.jpg,1\n", "Download the images, and list their paths.$"),
        ("a.jpg,1\n".encode("utf-16-le"), "--encoding"),
        ("path,label\r\na.jpg,cat\r\nb.jpg,dog\r\n".encode("utf-16-be"), "--encoding"),
        ("path,label\na.jpg,cat\nb.jpg,d\0\0\0", "line 3: the path or the label contains a NUL"),
        ("a.jpg,1,2\n", "could be the label: column 1, column 2. Pass --label-column"),
        ("a.jpg train 2\n", "could be the label"),
        ("a.jpg 1 2\n", "could be the label"),
        ("image,MEL,NV\na,0,1\nb,1,0\n", "boolean column for each of 'MEL', 'NV'.*pack a Dataset"),
        ("id,file_name\n17,a.jpg\n18,b.jpg\n", "no column that looks like a label.*--label-column: 'id'"),
        ("file,landmark_id,width\na.jpg,1,5\n", "--label-column: 'landmark_id', 'width'"),
        (",path\n0,a.jpg\n1,b.jpg\n", "no column that looks like a label"),
        ("1 a.jpg\n2 b.jpg\n3 c.jpg\n", "no column that looks like a label"),
        ("left,right,label\na.jpg,b.jpg,1\n", "could name the images: 'left', 'right'. Pass --path-column"),
        ("path,label\nx.jpg,1\n", "no row that names an image.*--images"),
        ("path,label\n", "no row"),
    ],
)
def test_ambiguous_or_malformed_table_is_rejected(tmp_path, data, message):
    with pytest.raises(ValueError, match=message) as caught:
        write_and_read_table(tmp_path, data)
    assert "--skip-bad" not in str(caught.value)


def test_id_matching_two_files_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"'a' could be a\.jpg, a\.png"):
        write_and_read_table(tmp_path, "id,label\na,1\n", ["a.jpg", "a.png"])


def test_unknown_column_is_rejected(tmp_path):
    with pytest.raises(ValueError, match=r"no column 'breed' for --label-column.*path, kind"):
        write_and_read_table(tmp_path, "path,kind\na.jpg,1\n", label_column="breed")


def test_labels_that_differ_only_in_unicode_form_are_one_class(tmp_path):
    assert write_and_read_table(tmp_path, f"a.jpg,é\nb.jpg,{NFD}\n").class_to_idx == {"é": 0}


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Cat", "cat", "dog"], "differ only in case"),
        (["cat", "cat.", "dog"], "punctuation"),
        (["0", "1.000", "2.000"], "decimal point"),
        (["haze", "haze water", "water"], "several labels"),
        (["1 2", "3 4", "3 4"], "several labels"),
        (["cat|dog", "cow", "cow"], "several labels"),
        (["1", "2", "n/a"], "mixes integers"),
        (["0.5", "0.25", "0.5"], "treated as names"),
        (["cat", "cat\u200b", "dog"], "differ only"),
        (["cat", "\x1b[32mcat", "dog"], "control characters"),
        (["train", "train", "val"], "look like splits"),
        (["cat", "NA", "dog"], "missing value"),
        (["cat", "dog # or a wolf", "dog"], "comment"),
        (["1", "2", "3"], "start at 1.*--classes"),
        (["-1", "0", "1"], "start at -1"),
        (["0", "2", "2"], "skip some numbers"),
    ],
)
def test_suspicious_labels_warn(tmp_path, labels, message):
    with pytest.warns(UserWarning, match=message):
        write_and_read_table(
            tmp_path, "".join(f"{name}.jpg,{label}\n" for name, label in zip("abc", labels, strict=True))
        )


def get_numbered_paths(directory, numbers=range(1, 41)):
    return [f"{directory}/{number}.png" for number in numbers]


def format_rows(pattern):
    return "".join(pattern.format(n=n, index=n - 1, label=n % 3) + "\n" for n in range(1, 41))


@pytest.mark.parametrize("missing_number", [1, 20, 40])
def test_missing_image_does_not_change_the_selected_directory(tmp_path, missing_number):
    present_numbers = [number for number in range(1, 41) if number != missing_number]
    files = [
        *get_numbered_paths("train", present_numbers),
        *get_numbered_paths("test"),
        *get_numbered_paths("masks"),
    ]
    for table in (
        "id,label\n" + format_rows("{n},{label}"),
        ",id,label\n" + format_rows("{index},{n},{label}"),
        "mask,image,label\n" + format_rows("masks/{n}.png,train/{n}.png,{label}"),
    ):
        source = write_and_read_table(tmp_path, table, [*files, "train/0.png"], "train.csv")
        assert [name.removesuffix(".png") for name in source.get_relative_names()] == [
            f"train/{n}" for n in range(1, 41)
        ]


def test_table_does_not_match_images_of_another_split(tmp_path):
    with pytest.raises(ValueError, match="--images"):
        write_and_read_table(
            tmp_path, "id,label\n" + format_rows("{n},{label}"), get_numbered_paths("train"), "test.csv"
        )


def test_header_with_unnamed_first_column(tmp_path):
    table = "40\nMale Smiling Young\n" + format_rows("a/{n}.png {label} 7 8")
    assert write_and_read_table(tmp_path, table, get_numbered_paths("a"), label_column="Male").labels[:3] == [
        1,
        2,
        0,
    ]


def test_first_row_with_missing_file_and_unique_label_is_data(tmp_path):
    assert (
        len(
            write_and_read_table(
                tmp_path, "77,rare\n" + format_rows("{n},common"), get_numbered_paths("a")
            ).paths
        )
        == 41
    )


def test_comment_lines_are_skipped(tmp_path):
    assert write_and_read_table(tmp_path, "#Image CLASS\n#ID: 1:37\na 4\n# a remark\nb 5\n").labels == [4, 5]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('path,label,title\na/1.png,0,"Weird Al\n' + format_rows("a/{n}.png,{label},x"), "unmatched quote"),
        ("path,photo_id\n" + format_rows("a/{n}.png,9{n}"), "no column that looks like a label"),
        ("path,landmark_id,country\n" + format_rows("a/{n}.png,{label},fr"), "'country', 'landmark_id'"),
        (format_rows("a/{n}.png cat train"), "could be the label"),
        (format_rows('{{"file_name": "a/{n}.png", "text": "a cat"}}'), "no column that looks like a label"),
        (format_rows('{{"file_name": "a/{n}.png", "label": {{"id": {label}}}}}'), "is an object"),
    ],
    ids=["quote", "id", "an id that repeats", "split", "caption", "object"],
)
def test_table_that_would_give_wrong_labels_is_rejected(tmp_path, table, message):
    with pytest.raises(ValueError, match=message):
        write_and_read_table(tmp_path, table, get_numbered_paths("a"))


@pytest.mark.parametrize("column_name", ["landmark_id", "wnid", "score"])
@pytest.mark.parametrize("index", [False, True])
def test_the_only_other_column_is_the_label_if_its_values_repeat(tmp_path, column_name, index):
    labels = [number % 30 for number in range(40)]
    table = pd.DataFrame({"path": get_numbered_paths("a"), column_name: labels}).to_csv(index=index)
    with pytest.warns(UserWarning, match=f"taken from '{column_name}'"):
        assert write_and_read_table(tmp_path, table, get_numbered_paths("a")).labels == labels
    with warnings.catch_warnings(action="error"):
        assert write_and_read_table(tmp_path, table, [], label_column=column_name).labels == labels


def test_id_column_is_not_a_label_when_rows_are_duplicated(tmp_path):
    with pytest.raises(ValueError, match="no column that looks like a label"):
        write_and_read_table(
            tmp_path, "path,uuid\n" + 2 * format_rows("a/{n}.png,u{n}"), get_numbered_paths("a")
        )


def test_extra_unnamed_column_in_every_row_warns(tmp_path):
    with pytest.warns(UserWarning, match="more cells than its header.*'x' in line 2"):
        assert write_and_read_table(tmp_path, "photo,label\na.jpg,1,x\nb.jpg,0,y\nc.jpg,0,z\n").labels == [
            1,
            0,
            0,
        ]


def test_long_cell_is_read_and_csv_field_size_limit_is_restored(tmp_path):
    limit, table = csv.field_size_limit(), io.StringIO()
    csv.writer(table).writerows([("id", "label", "mask"), ("a", 1, "1/2, " * limit), ("b", 0, "")])
    assert write_and_read_table(tmp_path, table.getvalue()).labels == [1, 0]
    assert csv.field_size_limit() == limit


def test_unreferenced_images_warn(tmp_path):
    files = ["a/1.jpg", "a/2.jpg", "a/3.jpg", "a/4.png", "a/._1.jpg", "a/notes.txt", "test/5.jpg"]
    with pytest.warns(UserWarning, match=r"Skipped 2 images .* such as a/3\.jpg, a/4\.png\."):
        write_and_read_table(tmp_path, f"a/1.jpg,0\n{tmp_path}/a/2.jpg,1\n", files)


def test_conflicting_labels_for_one_image_warn(tmp_path):
    with pytest.warns(UserWarning, match=r"different labels for .*a\.jpg"):
        assert write_and_read_table(tmp_path, "a.jpg,cat\na.jpg,dog\n", ["a.jpg"]).labels == [0, 1]


def test_duplicate_file_name_is_resolved_by_class_directory(tmp_path):
    source = write_and_read_table(
        tmp_path, "1.jpg,dog\n1.jpg,cat\n", ["images/cat/1.jpg", "images/dog/1.jpg"]
    )
    assert source.get_relative_names() == ["images/dog/1.jpg", "images/cat/1.jpg"]


def test_a_windows_1252_table_requires_the_encoding_option(tmp_path):
    data = "é.jpg;€\r\n".encode("cp1252")
    with pytest.raises(ValueError, match=r"not UTF-8.*--encoding.*cp1252"):
        write_and_read_table(tmp_path, data, ["é.jpg"])
    source = write_and_read_table(tmp_path, data, ["é.jpg"], encoding="cp1252")
    assert (source.get_relative_names(), source.class_to_idx) == (["é.jpg"], {"€": 0})


@pytest.mark.parametrize("encoding", ["cp932", "GBK", "utf-8-sig", "utf-16-le", "utf-32"])
def test_table_is_decoded_with_the_encoding_option(tmp_path, encoding):
    table = pd.DataFrame({"file": ["a.jpg", "b.jpg", "c.jpg"], "label": ["表", "助", "猫"]}).to_csv()
    with warnings.catch_warnings(action="error"):
        source = write_and_read_table(tmp_path, table.encode(encoding), encoding=encoding)
    assert [list(source.class_to_idx)[label] for label in source.labels] == ["表", "助", "猫"]

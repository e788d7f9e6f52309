"""Class names, indices and class maps, in the forms that users write them in."""

import pytest
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from patch_env import InputError
from patch_env.inputs.class_files import read_class_map, read_classes
from patch_env.inputs.classes import IMAGENET, Classes, DatasetLabel, get_imagenet_classes

NAMES = ["cat", "sea lion", "dog"]
NUMERIC_NAMES = sorted(map(str, range(12)))  # "0", "1", "10", "11", "2", ...


def list_names(classes):
    return [classes.get_name(index) for index in range(classes.count)]


@pytest.fixture
def write_file(tmp_path):
    def write(text):
        path = tmp_path / "classes.txt"
        path.write_bytes(text.encode())
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        "cat\r\nsea lion\r\n\r\ndog\r\n",
        "\ufeff0 cat\n1 sea lion\n2 dog",
        "2. sea lion\n1. cat\n3. dog\n",
        "cat, sea lion, dog",
        '"cat",\n"sea lion",\n"dog",\n',
        '"0","cat"\n"1","sea lion"\n"2","dog"\n',
        "0.0,cat\n1.0,sea lion\n2.0,dog\n",
        "dog,2\ncat,0\nsea lion,1\n",
        "dog 2\ncat 0\nsea lion 1\n",
        "name\ncat\nsea lion\ndog\n",
        "My classes\n\nLabel\ncat\nsea lion\ndog\n",
        "id,name\n0,cat\n1,sea lion\n2,dog\n",
        "id name\n0 cat\n1 sea lion\n2 dog\n",
        "sep=;\nMy classes;\nName;Index\ndog;2\ncat;0\n;\nsea lion;1\n",
        "Nummer\tTier\n0\tcat\n1\tsea lion\n2\tdog\n",
        ",label,count\n0,cat,40\n1,sea lion,7\n2,dog,12\n",
        "label,name\n2,dog\n0,cat\n1,sea lion\n",
        "name,notes\ncat,small\nsea lion,\ndog,large\n",
        "id,name\n0,cat, house cat\n1,sea lion\n2,dog\n",
        "| id | name |\n|---|---|\n| 0 | cat |\n| 1 | sea lion |\n| 2 | dog |\n",
        '// exported\n["cat",\n "sea lion", "dog"]',
        '{"1": "sea lion", "0": "cat", "2": "dog"}',
        '{"sea lion": 1, "cat": 0, "dog": 2}',
        "{0: 'cat',\n 1: 'sea lion',\n 2: 'dog'}",
        '{"0": ["n00000001", "cat"], "1": ["n00000002", "sea lion"], "2": ["n00000003", "dog"]}',
        '{"model_type": "vit", "id2label": {"0": "cat", "1": "sea lion", "2": "dog"}}',
    ],
)
def test_class_file_forms_give_the_same_names(write_file, text):
    assert list_names(read_classes(write_file(text))) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        NUMERIC_NAMES,
        ["1.5", "2.5"],
        ["1 euro", "2 euro"],
        ["20 km/h", "30 km/h"],
        ["0 km/h", "1 km/h", "5 km/h"],
        ["grade 1", "grade 0"],
        ["Formula 1", "Apollo 13"],
        ["background", "1 star", "2 stars"],
        ["id card", "first class", "label", "name"],
        ["label, tag", "box, carton"],
    ],
)
def test_names_that_resemble_indices_or_headers_stay_names(write_file, names):
    classes = read_classes(write_file("\n".join(names)))
    assert [classes.get_index(name, "label") for name in names] == list(range(classes.count))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,name\n0,cat\n2,dog\n", "expected index 1, got 2"),
        ("0 cat\n1 dog\n3 fox\n", "expected index 2, got 3"),
        ("0 cat\n1 dog\n1 fox\n", "expected index 2, got 1"),
        ("cat 2\ndog 1\n", "may be an index or part of the name"),
        ("0,cat\n0,dog\n", "expected index 1, got 0"),
        ("id,name\n0,cat\n1,dog\nTotal,2\n", "must have an index for '2'"),
        ("n/a,cat\n1,dog\n2,fox\n", "'n/a,cat' has no index"),
        ("id,english,latin\n0,cat,felis\n1,dog,canis\n", "one column titled 'name'"),
        ("id,name\n", "at least 2 names"),
        ('{"cat": "felis", "dog": "canis"}', "must map indices to names"),
        ('["cat", "dog"', "not a valid JSON"),
    ],
)
def test_ambiguous_class_file_raises(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_classes(write_file(text))


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.permutations(list(enumerate(NUMERIC_NAMES))) | st.permutations(list(enumerate(NAMES))))
def test_mapping_is_read_by_index_in_either_direction(pairs):
    expected = [name for _, name in sorted(pairs)]
    assert list_names(read_classes(dict(pairs))) == expected
    assert list_names(read_classes({name: index for index, name in pairs})) == expected


def test_set_of_names_raises():
    with pytest.raises(InputError, match="index order"):
        read_classes(set(NAMES))


def test_numeric_string_is_a_name_and_an_integer_is_an_index():
    classes = read_classes(NUMERIC_NAMES)
    assert classes.get_index("10", "label") == 2
    assert classes.get_index("10.0", "label") == 2
    assert classes.get_index(10, "label") == 10
    assert classes.get_index(DatasetLabel(0, ("10", "2")), "label") == 2


def test_index_as_text_raises_where_numbers_name_other_classes():
    with pytest.raises(InputError, match="Write an index as '#0'"):
        read_classes(["1", "2", "3"]).get_index("0", "label")


@pytest.mark.parametrize("names", [NAMES, NUMERIC_NAMES, ["1", "2", "3"], ["50", "30"], 12])
@pytest.mark.parametrize("width", [1, 2])
def test_formatted_index_reads_back_as_that_index(names, width):
    classes = read_classes(names)
    for index in range(classes.count):
        assert classes.get_index(classes.format_index(index, width), "label") == index


def test_exact_name_takes_precedence_over_other_spellings():
    assert read_classes(["a", "A"]).get_index("A", "label") == 1


def test_name_matches_with_composed_or_decomposed_accents():
    assert read_classes(["tea", "cafe\u0301"]).get_index("caf\u00e9", "label") == 1


def test_name_of_two_classes_raises_with_their_definitions():
    with pytest.raises(InputError, match=r"target 'crane' is ambiguous.*134.*bird.*517.*lifts"):
        get_imagenet_classes().get_index("crane", "target")


def test_misspelt_name_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'lionfish'"):
        get_imagenet_classes().get_index("lionfsh", "target")


def test_imagenet_names_are_recognised_only_in_imagenet_order():
    names = torchvision.models.ResNet18_Weights.DEFAULT.meta["categories"]
    assert Classes(1000, names).identity == IMAGENET
    assert Classes(1000, sorted(names)).identity != IMAGENET


@pytest.mark.parametrize(
    "text",
    [
        "cat, tabby\ndog -> 162\n",
        'My map\nclass;imagenet\n"cat";"tabby, tabby cat"\n2;beagle\n',
        'imagenet,class\n"tabby, tabby cat",cat\n162,dog\n',
        '{"cat": "tabby", "dog": 162}',
    ],
)
def test_class_map_forms_give_the_same_map(write_file, text):
    assert read_class_map(write_file(text), read_classes(NAMES)) == {0: 281, 2: 162}


def test_misspelt_first_row_of_a_class_map_is_not_a_header(write_file):
    with pytest.raises(InputError, match="got 'cta'"):
        read_class_map(write_file("cta, tabby\ndog, beagle\n"), read_classes(NAMES))

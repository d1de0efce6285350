import pytest
from support.tables import format_columns, read_table

from fitline.errors import FitlineError

CSV_TEXT = "id,x,g,day,the flag\n1,1,a,31/01/2024,true\n2,,b,15/02/2024,false\n3,3,,01/03/2025,true\n4,4,c,,false\n"


@pytest.fixture
def read_filtered(tmp_path):
    (tmp_path / "t.csv").write_text(CSV_TEXT)
    return lambda condition: read_table(tmp_path, "t.csv", filter=condition)


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [
        ("x > 1", "34"),
        ("not x > 1", "1"),
        ("x > 3 or g == 'b'", "24"),
        ("!(x > 3 & G == 'c')", "123"),
        ("g in ['a', 'c']", "14"),
        ("g not in ['a']", "234"),
        ("g != 'a'", "234"),
        ("x != 1", "234"),
        ("not g == 'a'", "234"),
        ("!(x %in% c(1, 3))", "24"),
        ("is.na(x) | is.na(g)", "23"),
        ("!is.na(day)", "123"),
        ("id %in% c(2, 3)", "23"),
        ("day >= '15 Feb 2024'", "23"),
        ("year(day) == 2024 and month(day) == 1", "1"),
        ("`the flag`", "13"),
        ("`the flag` == FALSE", "24"),
    ],
)
def test_filter_treats_missing_values_as_unequal_and_unordered(read_filtered, condition, expected_ids):
    assert "".join(format_columns(read_filtered(condition))["id"]) == expected_ids


def test_each_dropped_row_has_a_reason(read_filtered):
    table = read_filtered("x > 1")
    assert (table.rows_read, table.row_count) == (4, 2)
    assert table.dropped_counts == {"outside the filter `x > 1`": 1, "with a gap in the filter `x > 1`": 1}


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("x = 1", "Compare with =="),
        ("x", "not a condition"),
        ("1 < x < 4", "joined by `and`"),
        ("day > 2024-01-01", "dates in quotes"),
        ("day > '01/02/2024'", "not a clear date"),
        ("g != 'A'", "Did you mean 'a'"),
        ("dya > 1", "Did you mean 'day'"),
        ("x > 9", "none of the 4 rows"),
    ],
)
def test_invalid_filter_raises_a_specific_error(read_filtered, condition, message):
    with pytest.raises(FitlineError, match=message):
        read_filtered(condition)


@pytest.mark.parametrize("condition", ['g != ""', "x != NA", "x %in% c(1, NA)"])
def test_comparison_with_a_missing_value_suggests_is_na(read_filtered, condition):
    with pytest.raises(FitlineError, match=r"is\.na\("):
        read_filtered(condition)


def test_misspelled_level_in_a_filter_is_rejected(tmp_path):
    (tmp_path / "t.csv").write_text("x,land\n1,Scotland\n2,Austria\n")
    with pytest.raises(FitlineError, match="Did you mean 'Scotland'"):
        read_table(tmp_path, "t.csv", filter='land not in ["Scottland"]')
    assert read_table(tmp_path, "t.csv", filter='land != "Australia"').row_count == 2


def test_filter_compares_local_times_unless_the_bound_has_a_time_zone(tmp_path):
    (tmp_path / "t.csv").write_text("x,t\n1,2024-01-31T23:30:00+09:00\n2,2024-02-01T00:30:00+09:00\n")
    assert format_columns(read_table(tmp_path, "t.csv", filter='t >= "2024-02-01"'))["x"] == ["2"]
    assert format_columns(read_table(tmp_path, "t.csv", filter='t >= "2024-01-31 14:00Z"'))["x"] == ["1", "2"]

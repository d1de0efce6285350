import numpy as np
import polars as pl
import pytest
from support.tables import make_sample_frame, read_table

from fitline import FitlineError, fit
from fitline.config.load import validate_section
from fitline.config.specification import Specification
from fitline.models.design.coding import encode_levels
from fitline.models.design.design import make_design

FRAME = make_sample_frame()


@pytest.mark.parametrize(
    ("formula", "terms"),
    [
        ("y ~ g * h", "Intercept g[b] g[c] h[q] g[b]:h[q] g[c]:h[q]"),
        ("y ~ 0 + g + h", "g[a] g[b] g[c] h[q]"),
        ("y ~ x:g", "Intercept x:g[a] x:g[b] x:g[c]"),
        ("y ~ h / x", "Intercept h[q] h[p]:x h[q]:x"),
        ("y ~ g + g:h", "Intercept g[b] g[c] g[a]:h[q] g[b]:h[q] g[c]:h[q]"),
        ("y ~ C(site > 4) + I(x^2)", "Intercept C(site > 4)[TRUE] I(x^2)"),
    ],
)
def test_categories_are_coded_as_in_r(formula, terms):
    assert " ".join(fit(FRAME, formula=formula).coefficients.term) == terms


def test_the_reference_level_can_be_chosen():
    means = FRAME.groupby("g").y.mean()
    result = fit(FRAME, x="g", y="y", reference={"g": "c"})
    assert list(result.coefficients.term) == ["Intercept", "g[a]", "g[b]"]
    np.testing.assert_allclose(result.coefficients.estimate, [means.c, means.a - means.c, means.b - means.c])


def test_string_levels_sort_alphabetically_and_numbers_by_value():
    frame = FRAME.assign(g=FRAME.g.map({"a": "Zulu", "b": "échelle", "c": "apple"}), n=np.resize([10, 9], 60))
    assert list(fit(frame, x=["g", "C(n)"], y="y").coefficients.term)[1:] == ["g[échelle]", "g[Zulu]", "C(n)[10]"]


def test_any_column_name_is_valid_in_x_and_caret_means_power():
    frame = FRAME.rename(columns={"z": "Weight (kg) - net", "y": "2nd y%"})
    actual = fit(frame, x=["Weight (kg) - net", "x^2"], y="2nd y%").coefficients.estimate
    np.testing.assert_allclose(actual, np.linalg.lstsq(np.c_[np.ones(60), FRAME.z, FRAME.x**2], FRAME.y)[0])


def test_only_missing_values_in_used_columns_and_zero_weights_drop_rows():
    frame = FRAME.assign(junk=["about 3", *["1"] * 59])
    frame.loc[:2, "x"], frame.loc[2:3, "y"], frame.loc[10:30, "z"], frame.loc[40:44, "w"] = np.nan, np.nan, np.nan, 0
    details = fit(frame, x="x", y="y", weights="w").details
    assert (details.n, details.residual_df, details.rows_dropped) == (51, 49, 9)
    assert details.rows_dropped_by_reason == {
        "with no value for y": 2,
        "with no value for x": 2,
        "with a weight of zero": 5,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": "log(site)"}, r"row 1: site is 0, so 'log\(site\)' is undefined"),
        ({"x": "x", "weights": "site - 2"}, "site is 0, so 'site - 2' is -2: a weight cannot be negative"),
        ({"x": "name"}, "'name' has 60 different values in 60 rows, such as 'n0'"),
        ({"x": "g", "predict": [{"g": "d"}]}, "predict: .*never saw this g: unknown level 'd'"),
        ({"x": "log(x)", "predict": [{"x": 0}]}, "predict: .*x is 0"),
        ({"x": ["x", "z"], "predict": [{"x": 1}]}, r"predict\[0\]: this point has no value for 'z'"),
        ({"x": "g", "reference": {"g": "bb"}}, "unknown level 'bb'. Did you mean 'b'"),
        ({"x": "g", "filter": "g == 'a'"}, "'g' is 'a' in every row"),
        ({"x": "sight"}, "x: unknown column 'sight'. Did you mean 'site'"),
        ({"x": "g * 2"}, "no arithmetic"),
        ({"x": "getattr(x)"}, "'getattr' is not allowed"),
        ({"x": "x", "filter": "x > 99"}, "no row is left to fit: 60 outside"),
    ],
)
def test_bad_input_is_an_error_that_names_the_value(options, message):
    with pytest.raises(FitlineError, match=message):
        fit(FRAME.assign(name=[f"n{i}" for i in range(60)]), y="y", **options)


@pytest.mark.parametrize(
    ("levels", "order"),
    [
        (
            ["10 to 19", "Unknown", "Under 5", "5 to 9", "20 or more"],
            ["Under 5", "5 to 9", "10 to 19", "20 or more", "Unknown"],
        ),
        (
            ["$10,000-$19,999", ">$100,000", "<$10,000", "$20,000-$100,000"],
            ["<$10,000", "$10,000-$19,999", "$20,000-$100,000", ">$100,000"],
        ),
        (["site 10", "site 2"], ["site 10", "site 2"]),
    ],
)
def test_binned_levels_sort_by_their_numbers(levels, order):
    result = fit(make_sample_frame().assign(g=np.resize(levels, 60)), x="g", y="y", intercept=False)
    assert list(result.coefficients.term) == [f"g[{level}]" for level in order]


def test_term_removal_normalizes_spelling_and_rejects_absent_terms():
    terms = fit(make_sample_frame(), formula="y ~ X * factor(site) + z - x:C(Site) - Z").details.terms
    assert terms == [["X"], ["factor(site)"]]
    with pytest.raises(FitlineError, match="removes nothing"):
        fit(make_sample_frame(), formula="y ~ x + z - log(x)")


def test_a_product_in_x_is_ambiguous_but_other_arithmetic_is_not():
    with pytest.raises(FitlineError, match=r"\[x, z, x:z\] for several terms, or I\(x \* z\)"):
        fit(make_sample_frame(), x="x * z", y="y")
    assert fit(make_sample_frame(), x=["2 * x + 1", "x / w", "z - w"], y="y").details.rank == 4


def test_is_na_predictor_keeps_rows_with_missing_values():
    result = fit(make_sample_frame().assign(z=lambda f: f.z.where(f.site > 2)), x=["x", "is.na(z)"], y="y")
    assert result.details.n == 60 and result.coefficients.term[2] == "is.na(z)[TRUE]"


@pytest.mark.parametrize(
    ("values", "codes"),
    [([7, 7, 3, 3, 3, 7], [1, 1, 0, 0, 0, 1]), ([np.nan, np.nan, 9, 9, 5, 3], [-1, -1, -1, -1, -1, 0]), ([], [])],
)
def test_numeric_levels_map_to_their_indices(values, codes):
    assert encode_levels(np.array(values, float), pl.Series([3.0, 7.0])).tolist() == codes


def test_small_files_share_a_batch_and_keep_row_labels_and_time_zones(tmp_path):
    (tmp_path / "a.csv").write_text(
        "at,g,y\n2024-01-31 23:00-05:00,p,1\n2024-02-05 10:00-05:00,q,\n2024-03-01 10:00-05:00,q,2\n"
    )
    (tmp_path / "b.csv").write_text("y,g,at\n4,p,2024-04-01 10:00\n3,q,2024-06-01 10:00\n")
    design = make_design(
        validate_section(Specification, {"formula": "y ~ month(at) + g"}), read_table(tmp_path, "?.csv")
    )
    (rows,) = design.batches.evaluate_batches("", lambda rows: rows)
    assert rows.x.tolist() == [[1, 1, 0], [1, 3, 1], [1, 4, 0], [1, 6, 1]]
    assert rows.y.tolist() == [1, 2, 4, 3]
    assert design.get_row_labels(rows.positions) == ["a.csv row 2", "a.csv row 4", "b.csv row 2", "b.csv row 3"]

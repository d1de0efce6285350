import pytest

from fitline.config.formula.expansion import expand_formula
from fitline.errors import ConfigError


@pytest.mark.parametrize(
    ("formula", "expected_suffix"),
    [
        ("y ~ x + w | firm", "parts. For the same model, set `formula: y ~ x + w`, `absorb: [firm]`."),
        ("y ~ x | z", "`instruments: {x: [z]}`. For fixed effects, as in fixest, set `formula: y ~ x`, `absorb: [z]`."),
        ("y ~ x + w | z + w", "parts. For ivreg's model, set `formula: y ~ x + w`, `instruments: {x: [z]}`."),
        ("y ~ x + w | . - x + z", "parts. For ivreg's model, set `formula: y ~ x + w`, `instruments: {x: [z]}`."),
        ("y ~ w | x | z", "parts. For ivreg's model, set `formula: y ~ x + w`, `instruments: {x: [z]}`."),
        ("y ~ x | d ~ z", "`formula: y ~ d + x`, `instruments: {d: [z]}`."),
        ("y ~ x | firm + year | d ~ z", "`formula: y ~ d + x`, `absorb: [firm, year]`, `instruments: {d: [z]}`."),
        ("log(y) ~ 1 | 0 | a + b ~ z + w", "`formula: log(y) ~ a + b`, `instruments: {a: [z, w], b: [z, w]}`."),
        ("y ~ x | `a b`", '`absorb: ["a b"]`.'),
        ("y ~ x | firm^year", "`absorb: [firm_year]`. For firm^year, derive a column firm_year that combines them."),
        ("y ~ a > 1 | b > 1", "Put arithmetic inside I()."),
    ],
)
def test_multipart_formula_error_suggests_equivalent_keys(formula, expected_suffix):
    with pytest.raises(ConfigError) as raised:
        expand_formula(formula, [])
    assert raised.value.message.endswith(expected_suffix)

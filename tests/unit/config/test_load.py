import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paths import ROOT

from fitline.config.load import load_config, read_yaml
from fitline.config.schema import generate_json_schema, generate_key_reference
from fitline.errors import ConfigError

VALID_CONFIG = """\
datasets:
  epl:
    path: a.csv
regressions:
  goals:
    dataset: epl
    x: no
    y: points
    descent: {learning_rate: 1e-4, iterations: 1e6}
"""


@pytest.fixture
def load_project(tmp_path, monkeypatch):
    """Return a function that writes its argument to config.yaml and returns the validated project."""
    monkeypatch.chdir(tmp_path)

    def load_project(text):
        (tmp_path / "config.yaml").write_text(text, "utf-8")
        return load_config([tmp_path / "config.yaml"]).project

    return load_project


def test_no_stays_text_and_exponents_parse_as_numbers(load_project):
    regression = load_project("\ufeff" + VALID_CONFIG.replace("\n", "\r\n")).expanded_regressions["goals"]
    assert (regression.x, regression.descent.learning_rate, regression.descent.iterations) == (["no"], 1e-4, 10**6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate", "learning_rte", "config.yaml:9: regressions.goals.descent.learning_rte: .*'learning_rate'"),
        ("regressions", "regresions", "config.yaml:4: .*Did you mean 'regressions'"),
        ("dataset: epl", "dataset: elp", "config.yaml:6: regressions.goals.dataset: .*'epl'"),
        ("    y: points", "    y: points\n    y: rank", "config.yaml:9: duplicate key 'y', first given on line 8"),
        ("    y: points", "    y: [points", r"config.yaml:9: not valid YAML.*line 8"),
        ("    y: points", "\ty: points", "config.yaml:8: not valid YAML"),
        ("    y: points\n", "", "config.yaml:5: regressions.goals: `y` is missing"),
        ("y: points", "y: points\n    errors: hc3", "config.yaml:9: regressions.goals.errors: .*'HC3'"),
        ("y: points", "y: points\n    errors: {clutser: a}", "regressions.goals.errors.clutser: .*'cluster'"),
        ("y: points", "y: points\n    filter: open('x')", "config.yaml:9: .*'open' is not allowed"),
        ("1e-4", "-1", "learning_rate: this should be greater than 0"),
        ("iterations: 1e6", "iterations: 1e12, method: momentum", "at most 1,000,000 steps"),
        ("  goals:", "  ../../goals:", "cannot be a name"),
        ("  goals:", "  Goals: {dataset: epl, x: a, y: b}\n  goals:", "share the name"),
        ("a.csv", "!!python/object/apply:os.getcwd []", "config.yaml:3: YAML tags are not allowed"),
        ("datasets:", "__use_yte__: true\ndatasets:", "unknown key '__use_yte__'"),
        ("path: a.csv", "url: https://example.org/a.csv", "needs its `sha256`"),
        ("path: a.csv", "url: file:///a.csv", "must start with http"),
    ],
)
def test_config_error_is_one_line_with_its_location(load_project, old, new, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load_project(VALID_CONFIG.replace(old, new))
    assert "\n" not in str(raised.value)


def test_alias_expansion_and_nesting_depth_are_limited(load_project):
    alias_bomb = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 30))
    with pytest.raises(ConfigError, match="expands to more than"):
        load_project(alias_bomb)
    with pytest.raises(ConfigError, match="nests more than"):
        load_project("a: " + "[" * 50)
    with pytest.raises(ConfigError, match="nest"):
        load_project("a: " + "[" * 100_000)
    with pytest.raises(ConfigError, match="no anchor"):
        load_project("a: &a [*a]")


def test_each_x_expands_to_one_regression_per_predictor(load_project):
    fits = load_project(VALID_CONFIG.replace("x: no", "each_x: [wins, log(goals for)]")).expanded_regressions
    assert {name: spec.x for name, spec in fits.items()} == {
        "goals_wins": ["wins"],
        "goals_log_goals_for": ["log(goals for)"],
    }


def test_later_files_and_overrides_extend_the_first(tmp_path):
    (tmp_path / "a.yaml").write_text(VALID_CONFIG)
    (tmp_path / "b.yaml").write_text("regressions: {goals: {x: wins}}")
    project = load_config([tmp_path / "a.yaml", tmp_path / "b.yaml"], {"title": "Other"}).project
    assert (project.title, project.expanded_regressions["goals"].x, project.expanded_regressions["goals"].y) == (
        "Other",
        ["wins"],
        "points",
    )


EXAMPLE_CONFIG = (ROOT / "config.yaml").read_text("utf-8")
YAML_FRAGMENTS = [
    "",
    "\n",
    ": ",
    "[",
    "]",
    "{",
    "}",
    "*batch",
    "&a ",
    "<<",
    "- ",
    "null",
    "1e999",
    "true",
    '"',
    "\0",
    "? ",
    "---\n",
]


@settings(max_examples=300)
@given(
    st.lists(
        st.tuples(st.integers(400, len(EXAMPLE_CONFIG)), st.integers(0, 25), st.sampled_from(YAML_FRAGMENTS)),
        min_size=1,
        max_size=3,
    )
)
def test_mutated_config_loads_or_raises_config_error(tmp_path, edits):
    text = EXAMPLE_CONFIG
    for position, length, fragment in edits:
        text = text[:position] + fragment + text[position + length :]
    (tmp_path / "config.yaml").write_text(text, "utf-8")
    try:
        assert load_config([tmp_path / "config.yaml"]).project.dump_set_keys()
    except ConfigError as error:
        assert "config.yaml" in str(error)


def test_generated_schema_and_reference_are_up_to_date():
    assert (ROOT / "docs/config.schema.json").read_text("utf-8") == generate_json_schema(), (
        "run scripts/export_config_docs.py"
    )
    assert (ROOT / "docs/config.md").read_text("utf-8").endswith(generate_key_reference()), (
        "run scripts/export_config_docs.py"
    )


def test_the_schema_accepts_the_example_and_no_unknown_key():
    example, schema = read_yaml(EXAMPLE_CONFIG.encode(), "config.yaml")[0], json.loads(generate_json_schema())
    jsonschema.validate(example, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(example | {"titel": "x"}, schema)

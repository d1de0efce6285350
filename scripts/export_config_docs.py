"""Write docs/config.schema.json, and the tables of docs/config.md, from the config models."""

from pathlib import Path

from fitline.config.schema import generate_json_schema, generate_key_reference

DOCS_DIRECTORY = Path(__file__).resolve().parents[1] / "docs"
MARKER = "<!-- Generated from here on by scripts/export_config_docs.py. -->\n\n"

if __name__ == "__main__":
    (DOCS_DIRECTORY / "config.schema.json").write_text(generate_json_schema(), "utf-8")
    manual_section = (DOCS_DIRECTORY / "config.md").read_text("utf-8").partition(MARKER)[0]
    (DOCS_DIRECTORY / "config.md").write_text(manual_section + MARKER + generate_key_reference(), "utf-8")

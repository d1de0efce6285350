"""The sections of the report, each built as document blocks."""

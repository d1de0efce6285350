"""Restore the values of a module's `config:` that Snakemake parsed as YAML 1.1, where `no` is false."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import yaml
from snakemake.utils import update_config

from fitline.config.load import read_yaml
from fitline.workflow.snakemake_adapter import WorkflowAdapter


def restore_module_config(config: Mapping[str, Any], workflow: WorkflowAdapter) -> Mapping[str, Any]:
    """Return `config` as fitline's loader reads it. Values set by the user's Snakefile or `--config` are kept."""
    file_config: dict[str, Any] = {}
    for file in workflow.all_config_files:
        if file.suffix != ".json":
            update_config(file_config, read_yaml(file.read_bytes(), str(file))[0])
    file_values = _index_file_values(workflow.root_config, file_config)

    def restore_value(value: Any, file_value: Any) -> Any:
        """Return `value` with each scalar that YAML 1.1 converted replaced by its counterpart in `file_value`."""
        file_value = file_values.get(id(value), file_value)
        if isinstance(value, Mapping):
            return {
                key: restore_value(child, child_file_value)
                for key, child, child_file_value in _pair_entries(value, file_value)
            }
        if isinstance(value, list):
            return [
                restore_value(child, child_file_value)
                for _, child, child_file_value in _pair_entries(value, file_value)
            ]
        return file_value if _is_yaml_1_1_conversion(value, file_value) else value

    return restore_value(config, None)


def _index_file_values(value: Any, file_value: Any) -> dict[int, Any]:
    """Map the `id` of each nested mapping and list to its value in the files. A module may receive any of them."""
    if not isinstance(value, Mapping | list):
        return {}
    file_values = {id(value): file_value}
    for _, child, child_file_value in _pair_entries(value, file_value):
        file_values |= _index_file_values(child, child_file_value)
    return file_values


def _pair_entries(value: Mapping[Any, Any] | list[Any], file_value: Any) -> list[tuple[Any, Any, Any]]:
    """Return the original key, Snakemake's value and the files' value for each entry of `value`."""
    if isinstance(value, list):
        child_file_values = dict(enumerate(file_value)) if isinstance(file_value, list) else {}
        return [(index, child, child_file_values.get(index)) for index, child in enumerate(value)]
    section = file_value if isinstance(file_value, dict) else {}
    names = (next((name for name in section if _is_yaml_1_1_conversion(key, name)), key) for key in value)
    return [(name, child, section.get(name)) for name, child in zip(names, value.values(), strict=True)]


def _is_yaml_1_1_conversion(value: Any, file_value: Any) -> bool:
    """Return whether `value` is what YAML 1.1 makes of the scalar that fitline reads as `file_value`.

    Examples are False for "no", and the string "1e-3" for 0.001.
    """
    with suppress(ValueError, yaml.YAMLError):
        if isinstance(value, str):
            return isinstance(file_value, float) and float(value) == file_value
        return isinstance(file_value, str) and yaml.safe_load(file_value) == value
    return False

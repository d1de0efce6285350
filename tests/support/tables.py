import numpy as np
import pandas as pd

from fitline.config.dataset import DatasetConfig
from fitline.config.load import validate_section
from fitline.data.read import read_dataset
from fitline.data.store import Store
from fitline.data.table import format_column_value
from fitline.pipeline.datasets import prepare_table


def read_table(directory, path, **settings):
    dataset = validate_section(DatasetConfig, {"path": str(path), **settings})
    return prepare_table([read_dataset(dataset, directory, Store())[0]], dataset.read_options, Store())


def prepare_from(parent, reading, others=None):
    return prepare_table([], reading, Store(), {"parent": parent} | (others or {}), "parent")


def format_columns(table, *names):
    """Return each usable column as the text that a report would show, by lower-case name."""
    columns = [table.get_column(name).require_usable() for name in names] or [
        column.require_usable() for column in table.columns
    ]
    batches = [table.load_block(block, columns) for block in table.blocks]
    return {
        c.name.lower(): [format_column_value(v, c.dtype) for batch in batches for v in batch[c.key]] for c in columns
    }


def make_sample_frame(rows=60, seed=0):
    """Return two numeric and two categorical predictors, weights, and a y that is heteroskedastic in x."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": random.uniform(1, 9, rows),
            "z": random.normal(size=rows),
            "g": np.resize(["a", "b", "c"], rows),
            "h": np.resize(["p", "p", "q", "q"], rows),
            "site": np.resize(np.arange(10), rows),
            "w": random.uniform(0.5, 3, rows),
        }
    )
    return frame.assign(y=20 + 2 * frame.x - frame.z + 3 * (frame.g == "b") + frame.x / 3 * random.normal(size=rows))

"""Rebuild data/epl_standings.csv from match results.

python scripts/refresh_standings.py                       # downloads the pinned files
python scripts/refresh_standings.py --mirror DIRECTORY    # a directory that holds season-9394.csv and so on
"""

import argparse
import sys
from functools import partial
from pathlib import Path

from fitline.config.dataset import DatasetConfig
from fitline.data.read import read_dataset, validate_match_file
from fitline.data.sources.download import download_dataset_files
from fitline.data.store import Store
from fitline.errors import FitlineError
from fitline.results.csv_files import write_csv

ROOT = Path(__file__).resolve().parents[1]
URL = (
    "https://raw.githubusercontent.com/datasets/football-datasets/"
    "436a51f15258e7d0c6042c231227202b70a5a0ae/datasets/premier-league/season-{season}.csv"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default=URL, help="a URL that contains {season}")
    parser.add_argument("--last", type=int, default=2024, help="the year in which the last season starts")
    parser.add_argument("--mirror", type=Path, help="a directory to search before the network")
    parser.add_argument("--into", type=Path, default=ROOT, help="the project whose data/ gets the file")
    arguments = parser.parse_args()
    league = {"deductions": str(ROOT / "data/epl_deductions.csv"), "seasons": {"from": 1993, "to": arguments.last}}
    dataset = DatasetConfig.model_validate({"url": arguments.url, "league": league})
    mirrors = [str(arguments.mirror.absolute())] if arguments.mirror else []
    files = download_dataset_files(dataset, arguments.into, mirrors, partial(validate_match_file, dataset))
    table, standings = read_dataset(dataset, arguments.into, Store(), files)
    assert standings is not None
    write_csv(standings, arguments.into / "data/epl_standings.csv")
    print(*table.notes, *table.alerts, f"Wrote {standings.height} rows.", sep="\n")


if __name__ == "__main__":
    try:
        main()
    except FitlineError as error:
        sys.exit(str(error))

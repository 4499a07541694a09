"""The options that say which rows to use. It imports no reader, so that --help is quick."""

from dataclasses import dataclass

from psbench.config import COMMON, Options, option


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    title = "How --data is read"
    format: str | None = option(None, "csv, parquet, libsvm and more. Recognised if left out.")
    label: str | None = option(None, "The label column, by name or by number from 1.", group=COMMON)
    dense: str | None = option(None, "Columns to read as numbers, with commas between.")
    categorical: str | None = option(None, "Columns to read as ids.")
    ignore: str | None = option(None, "Columns to leave out.")
    slots: str | None = option(None, "MultiSlot text's schema: label,dense:float,C1..C26.")
    max_rows: int | None = option(None, "Read only the first rows of --data.", least=1)


@dataclass(frozen=True, kw_only=True)
class DataOptions(FileOptions):
    title = "Data"
    data: str | None = option(
        None, "Your own file, folder or pattern, in place of a workload.", group=COMMON
    )
    workload: str | None = option(
        None, "Generated data: ctr (the default), sparse or dense.", group=COMMON
    )
    skew: float | None = option(None, "A workload's Zipf exponent. Default: 1.1.", least=0, most=4)
    test_data: str | None = option(None, "Rows to score on. Default: the last 20% of --data.")
    eval_rows: int | None = option(None, "Score on at most this many held-out rows.", least=1)
    validation_rows: int | None = option(
        None, "Training rows set aside to pick the best point of a run.", least=0
    )
    cache_dir: str | None = option(None, "For converted data. Default: ~/.cache/psbench/data.")
    seed: int = option(0, "Seeds the data and the initial weights.", least=0)

"""Rows from a Hugging Face dataset, on the hub or in a folder. No dataset's code is run."""

from pathlib import Path
from typing import Any

from cotinterp.errors import InputError
from cotinterp.readers.parquet import arrow_table, check_expanded_size
from cotinterp.readers.tables import Table, choose_split, refuse_option


def dataset_table(source: str, split: str | None, subset: str | None) -> Table:
    import datasets

    folder = Path(source)
    saved = any((folder / name).is_file() for name in ("dataset_dict.json", "state.json"))
    if saved:
        refuse_option("subset", subset)
    try:
        for file in folder.rglob("*.parquet"):
            check_expanded_size(file)
        loaded = datasets.load_from_disk(source) if saved else _load(source, subset)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        what = "this folder" if folder.is_dir() else "there is no such file, and this id"
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"{what} cannot be loaded as a dataset: {cause}") from error
    if isinstance(loaded, datasets.DatasetDict):
        loaded = loaded[choose_split(list(loaded), split)]
    else:
        refuse_option("split", split)
    return arrow_table(loaded.with_format("arrow")[:])


def _load(source: str, subset: str | None) -> Any:
    import datasets

    loaded = datasets.load_dataset(source, subset)
    first = next(iter(loaded.values()))
    if first.info.builder_name != "csv":
        return loaded
    # By default a CSV's "None" becomes a missing value and its "007" a number. Ask for the text.
    as_text = {
        name: kind if isinstance(kind, datasets.ClassLabel) else datasets.Value("string")
        for name, kind in first.features.items()
    }
    features = datasets.Features(as_text)
    return datasets.load_dataset(source, subset, features=features, na_filter=False)

"""List the files at a location, detect their format, and concatenate them into one table."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from glob import glob
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileSelector, FileSystem, FileType, LocalFileSystem

from autonode.data.readers.base import COMPRESSIONS, File, Fragment, is_untyped
from autonode.data.readers.columnar import open_feather, open_parquet
from autonode.data.readers.delimited import open_delimited
from autonode.data.readers.documents import open_json_lines, open_spreadsheet
from autonode.errors import InputError

type Reader = Callable[[File, str], Fragment]

FORMATS: dict[str, tuple[Reader, tuple[str, ...]]] = {
    "Parquet": (open_parquet, (".parquet", ".parq", ".pq")),
    "CSV": (open_delimited, (".csv", ".tsv", ".txt")),
    "Feather": (open_feather, (".feather", ".arrow", ".ipc")),
    "JSON Lines": (open_json_lines, (".jsonl", ".ndjson", ".json")),
    "Excel": (open_spreadsheet, (".xlsx", ".xlsm", ".xls", ".ods")),
}
_FORMAT_NAMES_BY_EXTENSION = {
    extension: format_name for format_name, (_, extensions) in FORMATS.items() for extension in extensions
}
DELTA_LOG = "_delta_log"
_NULL_PARTITIONS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # the second is DuckDB's
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


def describe_formats() -> str:
    formats = ", ".join(f"{format_name} ({' '.join(extensions)})" for format_name, (_, extensions) in FORMATS.items())
    return f"The formats are {formats} and Delta. They may be in a .zip, and text may be {', '.join(COMPRESSIONS)}."


def resolve_location(location: str) -> tuple[FileSystem, list[str]]:
    """Return the file system, and the paths of the files and directories that a path, glob or URI names."""
    if "://" in location:
        filesystem, path = FileSystem.from_uri(location)
        return filesystem, [path]
    if (local := Path(location).expanduser()).exists():
        return LocalFileSystem(), [local.as_posix()]
    matches = map(Path, sorted(glob(str(local), recursive=True)))  # noqa: PTH207
    # Only the components that a wildcard matched can be hidden.
    fixed_count = next((index for index, part in enumerate(local.parts) if re.search(r"[*?[]", part)), 0)
    selects_extension = local.suffix.lower() in (
        *_FORMAT_NAMES_BY_EXTENSION,
        *COMPRESSIONS,
    )  # then `_old.csv` is meant too
    visible = (path for path in matches if not _is_hidden(path.parts[fixed_count : -1 if selects_extension else None]))
    return LocalFileSystem(), [path.as_posix() for path in visible if not path.name.startswith("~$")]


def find_delta_root(filesystem: FileSystem, paths: Sequence[str]) -> str | None:
    """Return the Delta table that holds `paths`, if any. A single file path is read as a plain file."""
    if len(paths) == 1 and filesystem.get_file_info(paths[0]).type == FileType.File:
        return None
    first = PurePosixPath(paths[0])
    depth = 1 + sum("=" in part for part in first.parts)
    for directory in [first, *first.parents][: depth + (len(paths) > 1)]:
        if filesystem.get_file_info(str(directory / DELTA_LOG)).type == FileType.Directory:
            return str(directory)
    return None


def list_files(filesystem: FileSystem, paths: Sequence[str]) -> list[File]:
    """Expand directories and archives, without markers such as `_SUCCESS` or empty files beside non-empty ones."""
    sizes: dict[str, int] = {}
    for info in filesystem.get_file_info(list(paths)):
        if info.type != FileType.Directory:
            sizes[info.path] = info.size
            continue
        for child in sorted(
            filesystem.get_file_info(FileSelector(info.path, recursive=True)), key=lambda each: each.path
        ):
            if child.is_file and not _is_hidden(PurePosixPath(child.path).relative_to(info.path).parts):
                sizes[child.path] = child.size
    files = [File(filesystem, path) for path, size in sizes.items() if size != 0 or not any(sizes.values())]
    return [member for file in files for member in (_read_archive(file) if file.extension == ".zip" else [file])]


def choose_format(files: Sequence[File], name: str) -> str:
    """Return the name of the format of all `files`. An unknown extension means Parquet, as Hive writes it."""
    examples = {
        _FORMAT_NAMES_BY_EXTENSION.get(file.extension, "Parquet"): PurePosixPath(file.path).name for file in files
    }
    if len(examples) > 1:
        listed = " and ".join(map(repr, examples.values()))
        raise InputError(f"{name} holds files of several formats, such as {listed}. Select one kind with a glob.")
    return next(iter(examples))


def concatenate_fragments(fragments: Sequence[Fragment], paths: Sequence[str], name: str) -> tuple[Fragment, list[str]]:
    """Return the rows of all `fragments`, and the columns that the `key=value` directories of their `paths` add."""
    if is_untyped(fragments[0].schema):
        for fragment, path in zip(fragments, paths, strict=True):
            if differences := set(fragment.schema.names) ^ set(fragments[0].schema.names):
                raise InputError(
                    f"The files in {name} do not all have the same columns: {PurePosixPath(path).name!r} and "
                    f"{PurePosixPath(paths[0]).name!r} differ in {sorted(differences)[:5]}."
                )
    schema = _unify_schemas([fragment.schema for fragment in fragments])
    partitions = {key: values for key, values in _parse_partitions(paths).items() if key not in schema.names}
    for key, values in partitions.items():
        schema = schema.append(pa.field(key, values.type))

    def scan_columns(columns: list[str]) -> Iterator[pa.RecordBatch]:
        selected = pa.schema([schema.field(column) for column in columns], schema.metadata)
        for index, fragment in enumerate(fragments):
            stored = set(fragment.schema.names)
            constants = {key: values[index] for key, values in partitions.items()}
            for batch in fragment.scan([column for column in columns if column in stored] or fragment.schema.names[:1]):
                arrays = [
                    batch[field.name].cast(field.type)
                    if field.name in stored
                    else pa.repeat(constants.get(field.name, pa.scalar(None, field.type)), len(batch))
                    for field in selected
                ]
                yield pa.RecordBatch.from_arrays(arrays, schema=selected) if arrays else batch.select([])

    if len(fragments) == 1 and not partitions:
        return fragments[0], []
    counters = [fragment.count_rows for fragment in fragments if fragment.count_rows]
    count_rows = (lambda: sum(count() for count in counters)) if counters else None
    return Fragment(schema, scan_columns, count_rows), list(partitions)


def _is_hidden(components: Sequence[str]) -> bool:
    return any(each.startswith((".", "_", "~$")) and "=" not in each for each in components)


def _read_archive(file: File) -> list[File]:
    try:
        with file.open_stream() as stream, zipfile.ZipFile(io.BytesIO(stream.read())) as archive:
            names = (member.filename for member in archive.infolist() if member.file_size)
            names = (name for name in sorted(names) if not _is_hidden(PurePosixPath(name).parts))
            return [File(file.filesystem, f"{file.path}/{name}", archive.read(name)) for name in names]
    except (zipfile.BadZipFile, RuntimeError) as error:  # the second is for a password or an unknown method
        raise OSError(str(error)) from error


def _unify_schemas(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Merge `schemas`, decoding the dictionaries and string views of a column whose types differ."""
    types: dict[str, set[pa.DataType]] = {}
    for field in (field for schema in schemas for field in schema):
        types.setdefault(field.name, set()).add(field.type)

    def decode_field(field: pa.Field) -> pa.Field:
        if len(types[field.name]) == 1:
            return field.with_nullable(True)
        data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        return pa.field(field.name, pa.large_string() if pa.types.is_string_view(data_type) else data_type)

    if len(schemas) == 1:
        return schemas[0]
    decoded = [pa.schema(map(decode_field, schema), schema.metadata) for schema in schemas]
    return pa.unify_schemas(decoded, promote_options="permissive")


def _parse_partitions(paths: Sequence[str]) -> dict[str, pa.Array]:
    """Return each key's value for each path: integers if that loses nothing, such as leading zeros, and else text."""
    directories = (PurePosixPath(path).parts[:-1] for path in paths)
    splits = ([name.split("=", 1) for name in names if "=" in name[1:]] for names in directories)
    path_partitions = [{unquote(key): unquote(value) for key, value in split} for split in splits]
    partitions = {}
    for key in dict.fromkeys(key for partition in path_partitions for key in partition):
        values = [
            None if partition.get(key) in _NULL_PARTITIONS else partition.get(key) for partition in path_partitions
        ]
        is_integer = all(value is None or _INTEGER.fullmatch(value) for value in values)
        partitions[key] = pa.array(values, pa.string()).cast(pa.int64() if is_integer else pa.string())
    return partitions

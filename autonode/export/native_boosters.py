"""Export a model's boosters in their libraries' formats, with a JSON manifest of their features and weights."""

from pathlib import Path
from typing import Any

from autonode.data.columns import CategoricalColumn
from autonode.data.table import RESERVED_CODE_COUNT
from autonode.ensemble.calibration import CALIBRATION_SERIALIZER
from autonode.errors import InputError
from autonode.export.text_inputs import name_text_models
from autonode.families.base import Files
from autonode.families.boosting import BoosterFeatures, is_low_cardinality
from autonode.families.registry import BOOSTERS, FAMILIES
from autonode.families.stages import GENERATED_FILE, load_generated_features, load_text_model
from autonode.model.predictor import Model, require_empty_directory
from autonode.support.files import stage_atomically, to_json
from autonode.support.messages import format_option


def export_boosters(model: Model, output_directory: Path) -> list[str]:
    """Write one file for each booster fit, and export.json. Return descriptions of what the export omits.

    Raises:
        InputError: If `model` has no booster, or `output_directory` is not empty.
    """
    boosters = [(weight, bag) for weight, bag in model.members if bag.family in BOOSTERS]
    if not boosters:
        raise InputError(
            "This model has no booster. A run saves each family's best model in RUN/families/. "
            f"Export NODE with {format_option('onnx')}."
        )
    require_empty_directory(output_directory)
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    categories = [column for column in model.schema.columns if isinstance(column, CategoricalColumn)]
    entries = []
    with stage_atomically(output_directory) as staging_directory:
        staging_directory.mkdir()
        for member_index, (weight, bag) in enumerate(boosters):
            for fit_index, files in enumerate(bag.fits):
                [model_file] = (name for name in files if name.startswith("model."))
                name = f"{member_index}-{bag.family}-{fit_index}{Path(model_file).suffix}"
                (staging_directory / name).write_bytes(files[model_file])
                features = _describe_features(model, categories, bag.family, files)
                entry = {"file": name, "family": bag.family, "weight": weight * bag.normalized_weights[fit_index]}
                if GENERATED_FILE in files:
                    entry["generated"] = generated_name = f"{Path(name).stem}.{GENERATED_FILE}"
                    (staging_directory / generated_name).write_bytes(files[GENERATED_FILE])
                entries.append(entry | {"features": features})
        manifest = {
            "task": model.task.to_json(),
            "boosters": entries,
            "constant": model.constant,
            "calibration": CALIBRATION_SERIALIZER.serialize(model.calibration),
            "levels": {column.name: [None] * RESERVED_CODE_COUNT + list(column.levels) for column in categories},
        }
        (staging_directory / "export.json").write_text(to_json(manifest))
    omitted_members = [
        f"{FAMILIES[bag.family].title} ({weight:.0%})" for weight, bag in model.members if bag.family not in BOOSTERS
    ]
    return [
        "the encoding of the columns, the ensemble and the calibration, which export.json describes",
        *([f"these members of the ensemble: {', '.join(omitted_members)}"] if omitted_members else []),
        *(["intervals and quantiles"] if model.intervals else []),
    ]


def _describe_features(
    model: Model, categories: list[CategoricalColumn], family: str, files: Files
) -> list[dict[str, Any]]:
    """Return a manifest entry for each input column of one booster, in order."""
    features: list[dict[str, Any]] = [
        {
            "column": column.name,
            "as": feature_name,
            "offset": getattr(column, "offset", 0),
            "scale": getattr(column, "scale", 1),
        }
        | ({"year_start": getattr(column, "year_start", 0)} if feature_name == "day of the year" else {})
        for column in model.schema.columns
        if not isinstance(column, CategoricalColumn)
        for feature_name in column.feature_names
    ]
    if text_model := load_text_model(files):
        name = name_text_models(model)[text_model]
        features += [{"as": "text model", "input": name, "index": index} for index in range(text_model.width)]
    if generated := load_generated_features(files):
        features += [{"as": "generated", "index": index} for index in range(generated.width)]
    if family != "catboost":
        statistics, start = BoosterFeatures.from_files(files).categories, 0
        for column in (categories[index] for index in statistics.columns):
            level_statistics = statistics.statistics[
                start : (start := start + len(column.levels) + RESERVED_CODE_COUNT)
            ]
            features += [
                {"column": column.name, "as": "lookup", "by_code": lookup.tolist()} for lookup in level_statistics.T
            ]
        categories = [column for column in categories if is_low_cardinality(len(column.levels) + RESERVED_CODE_COUNT)]
    return features + [{"column": column.name, "as": "code"} for column in categories]

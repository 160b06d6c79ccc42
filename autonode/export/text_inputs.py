"""The outputs of a model's text stages, which an exported model takes precomputed."""

from typing import Any

import numpy as np

from autonode.data.sources import open_source
from autonode.families.stages import load_text_model
from autonode.features.text_model import TextModel
from autonode.model.predictor import Model


def name_text_models(model: Model) -> dict[TextModel, str]:
    """Return the input name of each distinct text model. The fits of one fold share theirs."""
    text_models = dict.fromkeys(load_text_model(files) for _, bag in model.members for files in bag.fits)
    return {each: f"text model:{index}" for index, each in enumerate(filter(None, text_models))}


def compute_text_inputs(model: Model, data: Any) -> dict[str, np.ndarray]:
    """Return each text model's outputs for the rows of `data`, shape (row_count, width), by its name in the export."""
    if not (names := name_text_models(model)):
        return {}
    source = open_source(data, model.schema.names)
    texts = model.schema.encode(source.read(model.schema.resolve_input_columns(source.columns))).texts
    assert texts is not None
    return {name: text_model.predict(texts) for text_model, name in names.items()}

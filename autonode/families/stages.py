"""Fit and load any family behind the feature stages: the text model, then the generated features."""

from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import numpy as np

from autonode.data.table import LabeledTable, Table
from autonode.data.task import Task
from autonode.data.texts import Texts
from autonode.families.base import Files, FitContext, FoldData, Params, Predict, deserialize_arrays, serialize_arrays
from autonode.families.registry import STAGE_PARAMETERS, has_generated_features, import_family
from autonode.features.generated import GeneratedFeatures
from autonode.features.text_model import TextModel, append_numbers

if TYPE_CHECKING:
    from autonode.features.generator import FeatureGenerator

GENERATED_FILE = "generated.safetensors"
TEXT_FILE = "text.safetensors"
STAGE_FILES = (TEXT_FILE, GENERATED_FILE)
# By file content. The fits of one fold have the same file, so an ensemble loads and evaluates it once.
_TEXT_MODELS: WeakValueDictionary[bytes, TextModel] = WeakValueDictionary()


@dataclass
class StagedFold:
    """One fold's rows, with what the stages and the families have prepared from them.

    Attributes:
        keeps_all_families: Whether the prepared rows of earlier families stay cached, or only the last one's.
    """

    train: LabeledTable
    valid: Table
    keeps_all_families: bool = True
    _text_files: Files = field(default_factory=dict)
    _generator: "FeatureGenerator | None" = None
    # By family: the sizes of its last fit, the rows with those features, and the stages' files.
    _prepared: dict[str, tuple[tuple[int, ...], FoldData, Files]] = field(default_factory=dict)

    def fit_stages(self, family: str, params: Params, task: Task, threads: int) -> None:
        """Fit the stages that `params` asks for, unless they are cached."""
        if self.train.table.texts is not None:
            self._apply_text_stage(self.train.table.texts, task)
        sizes = _get_stage_sizes(params)
        if family not in self._prepared or self._prepared[family][0] != sizes:
            if not self.keeps_all_families:
                self._prepared.clear()
            self._prepared[family] = sizes, *self._apply_stages(sizes, task, threads)

    def fit(self, family: str, params: Params, context: FitContext) -> Files:
        """Return the files of the stages and of the family's model."""
        self.fit_stages(family, params, context.task, context.threads)
        _, data, stage_files = self._prepared[family]
        family_params = {name: value for name, value in params.items() if name not in STAGE_PARAMETERS}
        return self._text_files | stage_files | import_family(family).fit(data, family_params, context)

    def _apply_stages(self, sizes: tuple[int, ...], task: Task, threads: int) -> tuple[FoldData, Files]:
        if not any(sizes):
            return FoldData(self.train, self.valid), {}
        from autonode.features.generator import FeatureGenerator  # prediction does not need it

        self._generator = self._generator or FeatureGenerator(self.train, task, threads)
        features, table = self._generator.build_features(*sizes)
        data = FoldData(LabeledTable(table, self.train.labels), features.transform(self.valid))
        return data, {GENERATED_FILE: serialize_arrays(features.to_arrays())} if features.width else {}

    def _apply_text_stage(self, texts: Texts, task: Task) -> None:
        """Replace the text of `train` and `valid` with the text model's outputs, which frees its memory."""
        from autonode.features.text_training import fit_text_model  # prediction does not need it

        model, out_of_fold = fit_text_model(texts, self.train.labels, task)
        self._text_files = {TEXT_FILE: serialize_arrays(model.to_arrays())}
        self.valid = replace(model.transform(self.valid), texts=None)
        self.train = LabeledTable(replace(append_numbers(self.train.table, out_of_fold), texts=None), self.train.labels)


def warm_up_fit(family: str, params: Params, has_text: bool = False) -> None:
    """Import the libraries and load the kernels that a fit with `params` needs."""
    import_family(family).warm_up()
    if has_text:
        import_module("autonode.features.text_training").warm_up()
    if has_generated_features(params):
        import_module("autonode.features.generator").warm_up()


def load_text_model(files: Files) -> TextModel | None:
    """Return a fit's text stage, whose `transform` appends `width` numbers before any generated features."""
    if (content := files.get(TEXT_FILE)) is None:
        return None
    if (model := _TEXT_MODELS.get(content)) is None:
        model = _TEXT_MODELS[content] = TextModel.from_arrays(deserialize_arrays(content))
    return model


def load_generated_features(files: Files) -> GeneratedFeatures | None:
    return GeneratedFeatures.from_arrays(deserialize_arrays(files[GENERATED_FILE])) if GENERATED_FILE in files else None


def load_predictor(family: str, files: Files, task: Task, threads: int) -> Predict:
    """Return the prediction function of the files that `StagedFold.fit` returned."""
    predict = import_family(family).load(files, task, threads)
    stages = [stage for stage in (load_text_model(files), load_generated_features(files)) if stage is not None]

    def predict_with_stages(table: Table) -> np.ndarray:
        for stage in stages:
            table = stage.transform(table)
        return predict(table)

    return predict_with_stages if stages else predict


def _get_stage_sizes(params: Params) -> tuple[int, ...]:
    return tuple(params.get(name, 0) for name in STAGE_PARAMETERS)

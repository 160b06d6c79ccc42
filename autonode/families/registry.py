"""The families by name, with the parameters that each accepts. Nothing here imports a family's library."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any, cast

from autonode.families.base import Family, Params


@dataclass(frozen=True)
class ParameterDomain:
    """The values that a parameter may take: a string in `choices`, or a `value_type` from `low` to `high`."""

    value_type: type
    low: float = 0
    high: float = float("inf")
    choices: tuple[str, ...] = ()

    def __contains__(self, value: Any) -> bool:
        if self.value_type is str:
            return value in self.choices
        accepted_types = (int, float) if self.value_type is float else (self.value_type,)
        return type(value) in accepted_types and self.low <= value <= self.high

    def __str__(self) -> str:
        if self.value_type in (str, bool):
            return "one of " + ", ".join(self.choices or ("true", "false"))
        upper = f" to {self.high:g}" if self.high < float("inf") else " up"
        return f"{'an integer' if self.value_type is int else 'a number'} from {self.low:g}{upper}"


@dataclass(frozen=True)
class FamilyInfo:
    title: str  # display name
    packages: tuple[str, ...]  # required for prediction
    parameters: dict[str, ParameterDomain]


_POSITIVE_INT = ParameterDomain(int, 1)
_NON_NEGATIVE_INT = ParameterDomain(int)
_POSITIVE = ParameterDomain(float, 1e-9)
_NON_NEGATIVE = ParameterDomain(float)
_FRACTION = ParameterDomain(float, 0.01, 1)
_BOOL = ParameterDomain(bool)
_BOOSTING_PARAMETERS = {"learning_rate": _POSITIVE, "max_rounds": _POSITIVE_INT}

# In the order of their baseline trials: a fast family first, and the auxiliary family last.
FAMILIES = {
    "lightgbm": FamilyInfo("LightGBM", ("numba",), _BOOSTING_PARAMETERS | {
        "num_leaves": ParameterDomain(int, 2, 131_072),
        "min_data_in_leaf": _POSITIVE_INT,
        "min_sum_hessian_in_leaf": _NON_NEGATIVE,
        "feature_fraction": _FRACTION,
        "feature_fraction_bynode": _FRACTION,
        "bagging_fraction": _FRACTION,
        "lambda_l1": _NON_NEGATIVE,
        "lambda_l2": _NON_NEGATIVE,
        "extra_trees": _BOOL,
        "max_bin": ParameterDomain(int, 2),
        "min_data_per_group": _POSITIVE_INT,
        "cat_l2": _NON_NEGATIVE,
        "cat_smooth": _NON_NEGATIVE,
        "max_cat_to_onehot": _POSITIVE_INT,
        "max_depth": ParameterDomain(int, -1),
        "min_gain_to_split": _NON_NEGATIVE,
        "path_smooth": _NON_NEGATIVE,
        "max_delta_step": _NON_NEGATIVE,
    }),
    "xgboost": FamilyInfo("XGBoost", ("numba", "xgboost"), _BOOSTING_PARAMETERS | {
        "max_depth": _NON_NEGATIVE_INT,
        "max_leaves": _NON_NEGATIVE_INT,
        "min_child_weight": _NON_NEGATIVE,
        "subsample": _FRACTION,
        "colsample_bytree": _FRACTION,
        "colsample_bylevel": _FRACTION,
        "colsample_bynode": _FRACTION,
        "reg_alpha": _NON_NEGATIVE,
        "reg_lambda": _NON_NEGATIVE,
        "gamma": _NON_NEGATIVE,
        "max_cat_to_onehot": _POSITIVE_INT,
        "max_bin": ParameterDomain(int, 2),
        "max_delta_step": _NON_NEGATIVE,
        "grow_policy": ParameterDomain(str, choices=("depthwise", "lossguide")),
    }),
    "node": FamilyInfo("NODE", ("numba",), {
        "layers": _POSITIVE_INT,
        "total_trees": _POSITIVE_INT,
        "depth": ParameterDomain(int, 1, 12),
        "tree_dim": _POSITIVE_INT,
        "learning_rate": _POSITIVE,
        "batch_size": _POSITIVE_INT,
        "head": ParameterDomain(str, choices=("mean", "linear")),
        "groups": _POSITIVE_INT,
        "embedding_dim": _NON_NEGATIVE_INT,
        "mixes": _NON_NEGATIVE_INT,
        "dropout": ParameterDomain(float, 0, 0.9),
        "weight_decay": _NON_NEGATIVE,
        "split_scale": _POSITIVE,
        "checkpoint_steps": _POSITIVE_INT,
        "patience": _POSITIVE_INT,
        "max_steps": _POSITIVE_INT,
        "shorten_for_small_tables": _BOOL,
        "alpha": ParameterDomain(float, 1),
        "choice": ParameterDomain(str, choices=("entmax", "softmax", "gumbel_softmax", "sparsemax")),
        "loss": ParameterDomain(str, choices=("cross_entropy", "brier")),
        "label_smoothing": ParameterDomain(float, 0, 0.9),
        "link": ParameterDomain(str, choices=("softmax", "entmax", "sparsemax")),
        "components": ParameterDomain(int, 1, 32),
        "averaged_checkpoints": _POSITIVE_INT,
        "linearity": ParameterDomain(float, 0, 1),
        "frequency_scale": _POSITIVE,
        "beta2": ParameterDomain(float, 0.5, 0.9999),
    }),
    "catboost": FamilyInfo("CatBoost", ("catboost",), _BOOSTING_PARAMETERS | {
        "depth": ParameterDomain(int, 1, 16),
        "l2_leaf_reg": _NON_NEGATIVE,
        "random_strength": _NON_NEGATIVE,
        "rsm": _FRACTION,
        "bagging_temperature": _NON_NEGATIVE,
        "leaf_estimation_iterations": _POSITIVE_INT,
        "one_hot_max_size": ParameterDomain(int, 0, 255),
        "max_ctr_complexity": ParameterDomain(int, 1, 8),
        "border_count": ParameterDomain(int, 1, 65_535),
        "model_size_reg": _NON_NEGATIVE,
        "bootstrap_type": ParameterDomain(str, choices=("Bayesian", "Bernoulli", "MVS", "No")),
        "grow_policy": ParameterDomain(str, choices=("SymmetricTree", "Depthwise", "Lossguide")),
    }),
    "extra_trees": FamilyInfo("Extra trees", ("numba",), {
        "trees": _POSITIVE_INT,
        "max_features": _FRACTION,
        "min_samples_leaf": _POSITIVE_INT,
    }),
    "linear": FamilyInfo("Linear", ("numba",), {
        "segments": _POSITIVE_INT,
        "smoothness": _POSITIVE,
        "linearity": ParameterDomain(float, 0, 1),
    }),
    "kernel": FamilyInfo("Kernel", ("numba",), {
        "centers": ParameterDomain(int, 1, 20_000),
        "bandwidth": _POSITIVE,
        "metric_iterations": _NON_NEGATIVE_INT,
        "diagonal_weight": ParameterDomain(float, 0, 1),
        "linearity": ParameterDomain(float, 0, 1),
    }),
}  # fmt: skip
# Every family also takes these, in the order of the arguments of `FeatureGenerator.build_features`.
STAGE_PARAMETERS = {"generated_expressions": _NON_NEGATIVE_INT, "generated_keys": _NON_NEGATIVE_INT}
BOOSTERS = ("lightgbm", "xgboost", "catboost")
AUXILIARY_FAMILIES = ("extra_trees", "linear", "kernel")  # searched only while they improve the ensemble


def import_family(name: str) -> Family:
    return cast(Family, import_module(f"autonode.families.{name}"))


def has_generated_features(params: Params) -> bool:
    return any(params.get(name) for name in STAGE_PARAMETERS)

"""scikit-learn estimators: one NODE, or the whole search."""

from autonode.estimators.node import NodeClassifier, NodeRegressor
from autonode.estimators.search import AutoNodeClassifier, AutoNodeRegressor

__all__ = ["AutoNodeClassifier", "AutoNodeRegressor", "NodeClassifier", "NodeRegressor"]

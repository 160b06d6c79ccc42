import numpy as np
import pytest

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.ensemble.calibration import compute_calibration_error, fit_calibration
from autonode.stats.metrics import METRICS

ROWS = np.arange(5000)
MULTICLASS_TASK = Task("y", "multiclass", [0, 1, 2], "int64")


@pytest.mark.parametrize("overconfidence", [1, 1.8, 0.6])
def test_temperature_corrects_miscalibration_and_preserves_the_argmax(overconfidence):
    generator = np.random.default_rng(0)
    logits = 1.5 * generator.normal(size=(5000, 3))
    labels = Labels((logits + generator.gumbel(size=logits.shape)).argmax(1), None, ROWS)
    probabilities = MULTICLASS_TASK.apply_inverse_link(logits * overconfidence)
    calibration = fit_calibration(probabilities, ROWS, labels, METRICS["log_loss"], MULTICLASS_TASK)
    assert calibration.temperature == (1 if overconfidence == 1 else pytest.approx(overconfidence, rel=0.06))
    assert (calibration.apply(probabilities).argmax(1) == logits.argmax(1)).all()
    assert compute_calibration_error(labels, calibration.apply(probabilities)) < 0.025


@pytest.mark.parametrize("bias", [0, 1.25])
def test_accuracy_threshold_changes_only_for_a_biased_model(bias):
    generator, task = np.random.default_rng(0), Task("y", "binary", [0, 1], "int64")
    logits = 2 * generator.normal(size=5000)
    labels = Labels((logits > generator.logistic(size=5000)).astype(int), None, ROWS)
    probabilities = task.apply_inverse_link(logits + bias)
    calibration = fit_calibration(probabilities, ROWS, labels, METRICS["accuracy"], task)
    assert (calibration.class_weights is calibration.class_biases is None) == (bias == 0)
    assert (calibration.apply_class_weights(calibration.apply(probabilities)).argmax(1) == (logits > 0)).mean() > 0.92

import numpy as np
import pytest
import torch
from entmax import entmax15, entmax15_loss, sparsemax, sparsemax_loss
from torch.nn import functional

from autonode.data.table import Labels
from autonode.data.task import Task
from autonode.node import links
from autonode.node.loss_gradients import get_loss_gradient
from autonode.node.losses import build_objective, classification_loss

DISTRIBUTION = Task("y", "regression", [], "double", has_distribution=True)


def make_logits_and_targets(class_count):
    torch.manual_seed(0)
    return 2 * torch.randn(2, class_count, 40), torch.randint(max(class_count, 2), (40,))


@pytest.mark.parametrize("outputs", [1, 4])
@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_cross_entropy_matches_torch_including_single_logit(outputs, smoothing):
    logits, targets = make_logits_and_targets(outputs)
    padded = functional.pad(logits, (0, 0, int(outputs == 1), 0))
    expected = functional.cross_entropy(padded, targets.expand(2, -1), reduction="none", label_smoothing=smoothing)
    torch.testing.assert_close(classification_loss(logits, targets, "cross_entropy", "softmax", smoothing), expected)


def test_soft_labels_equal_weighted_copies():
    (logits, _), probabilities = make_logits_and_targets(4), torch.randn(40, 4).softmax(1)
    copies = [
        probabilities[:, k] * classification_loss(logits, torch.full((40,), k), "cross_entropy", "softmax", 0)
        for k in range(4)
    ]
    torch.testing.assert_close(classification_loss(logits, probabilities, "cross_entropy", "softmax", 0), sum(copies))


@pytest.mark.parametrize(
    ("link", "link_function", "loss"), [("entmax", entmax15, entmax15_loss), ("sparsemax", sparsemax, sparsemax_loss)]
)
def test_sparse_links_match_the_entmax_package(link, link_function, loss):
    logits, targets = make_logits_and_targets(5)
    actual = classification_loss(logits.requires_grad_(), targets, "cross_entropy", link, 0)[0]
    expected = loss(logits[0].T, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value.sum(), logits) for value in (actual, expected)))
    rows = logits[0].T.detach()
    np.testing.assert_allclose(links.entmax(rows.numpy(), links.ALPHAS[link]), link_function(rows, 1), atol=1e-5)


def test_brier_gradient_vanishes_on_confident_error_unlike_cross_entropy():
    logit = torch.full((1, 1, 1), -12.0, requires_grad=True)
    losses = (
        classification_loss(logit, torch.ones(1).long(), loss, "softmax", 0) for loss in ("brier", "cross_entropy")
    )
    assert [float(torch.autograd.grad(value, logit)[0]) for value in losses] == pytest.approx([0, -1], abs=1e-4)


@pytest.mark.parametrize("has_label_errors", [False, True])
def test_mixture_loss_with_fixed_variance_is_squared_error_plus_label_variance(has_label_errors):
    true_values, means, errors = np.random.default_rng(0).random((3, 30))
    loss, targets = build_objective(
        DISTRIBUTION, Labels(true_values, None, np.arange(30), errors=errors if has_label_errors else None), "", "", 0
    )
    outputs = torch.tensor(np.stack([np.zeros(30), means, np.full(30, np.log(0.5))]))[None]
    expected = np.log(0.5 * np.sqrt(2 * np.pi)) + ((true_values - means) ** 2 + has_label_errors * errors**2) / (
        2 * 0.5**2
    )
    np.testing.assert_allclose(loss(outputs, torch.from_numpy(targets))[0], expected, rtol=1e-5)


@pytest.mark.parametrize(("classes", "has_soft_labels"), [(0, False), (2, False), (2, True), (5, False), (5, True)])
def test_closed_form_gradients_match_autograd_on_large_outputs(classes, has_soft_labels):
    kind = {0: "regression", 2: "binary", 5: "multiclass"}[classes]
    task, rng = Task("y", kind, list(range(classes)), "int64"), np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(classes), 40) if has_soft_labels else None
    labels = Labels(rng.integers(classes or 9, size=40), None, np.arange(40), probabilities)
    loss, targets = build_objective(task, labels, "cross_entropy", "softmax", 0)
    outputs = (make_logits_and_targets(task.output_count)[0] * torch.logspace(-1, 2, 40)).requires_grad_()
    [expected] = torch.autograd.grad(loss(outputs, torch.from_numpy(targets)).sum(), outputs)
    with np.errstate(over="ignore"):
        actual = get_loss_gradient(task, "cross_entropy", "softmax", 0)(outputs.detach().numpy(), targets)
    torch.testing.assert_close(torch.from_numpy(actual), expected)


def test_other_objectives_have_no_closed_form_gradient():
    task = Task("y", "binary", [0, 1], "int64")
    others = [("brier", "softmax", 0), ("cross_entropy", "entmax", 0), ("cross_entropy", "softmax", 0.1)]
    assert [get_loss_gradient(task, *other) for other in others] == [None] * 3
    assert get_loss_gradient(DISTRIBUTION, "cross_entropy", "softmax", 0) is None

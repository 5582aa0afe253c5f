import numpy as np
from sklearn.metrics import precision_recall_curve

from cellchoir.projection.classification import compute_precision_recall, predict_with_balanced_forest


def test_without_information_a_rare_class_gets_half_the_votes():
    rng, classes = np.random.default_rng(0), (np.arange(50) < 10) * 1
    _, new = predict_with_balanced_forest(np.zeros((50, 2)), classes, np.arange(50), np.zeros((1, 2)), rng=rng)
    np.testing.assert_allclose(new, 0.5, atol=0.02)


def test_the_precision_recall_curve_is_scikit_learns():
    truth, score = np.arange(30) < 6, np.random.default_rng(0).integers(6, size=30) / 5
    precision, recall, _ = precision_recall_curve(truth, score)
    np.testing.assert_allclose(compute_precision_recall(truth, score), [precision[-2::-1], recall[-2::-1]])

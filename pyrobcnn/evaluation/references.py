"""Two models from outside the library that any method should be judged against.

Each trains on x, [N, Q], and y, [N], and predicts at `x_test`. For regression `num_classes` is 0.
"""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import KFold, cross_val_predict
from torch import Tensor

from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction


def baseline(x: Tensor, y: Tensor, x_test: Tensor, num_classes: int, seed: int) -> Prediction:
    """Ignore the inputs, and predict the classes' shares, or a Gaussian like the targets."""
    if num_classes:
        counts = y.bincount(minlength=num_classes) + 0.5
        return ClassPrediction.from_probs((counts / counts.sum()).expand(len(x_test), -1))
    return RegressionPrediction.from_moments(y.mean().expand(len(x_test)), y.std().clamp_min(1e-12))


def boosted_trees(x: Tensor, y: Tensor, x_test: Tensor, num_classes: int, seed: int) -> Prediction:
    """Predict with scikit-learn's gradient boosting, which stops early if there are rows to spare.

    A regressor's variance is a second model, of its held-out squared errors.
    """
    inputs = x.numpy()
    targets = y.numpy()
    new = x_test.numpy()
    stops = len(y) >= 100
    if stops and num_classes:
        _, class_sizes = y.unique(return_counts=True)
        stops = int(class_sizes.min()) >= 2 and len(y) >= 10 * num_classes
    settings = {
        "max_iter": 500 if stops else 50,
        "early_stopping": stops,
        "learning_rate": 0.05,
        "random_state": seed,
        "validation_fraction": 0.15,
        "min_samples_leaf": min(20, 1 + len(y) // 10),
    }
    if num_classes:
        classifier = HistGradientBoostingClassifier(**settings).fit(inputs, targets)
        probs = np.full((len(new), num_classes), 1e-4 / num_classes)
        seen = classifier.classes_
        probs[:, seen] += (1 - 1e-4) * classifier.predict_proba(new)[:, : len(seen)]
        return ClassPrediction.from_probs(probs / probs.sum(1, keepdims=True))

    regressor = HistGradientBoostingRegressor(**settings)
    folds = KFold(3, shuffle=True, random_state=seed)
    squares = (cross_val_predict(regressor, inputs, targets, cv=folds) - targets) ** 2
    spread = HistGradientBoostingRegressor(loss="gamma", max_depth=3, **settings)
    variance = spread.fit(inputs, squares + 0.05 * squares.mean() + 1e-24).predict(new)
    mean = regressor.fit(inputs, targets).predict(new)
    return RegressionPrediction.from_moments(mean, np.sqrt(variance))


REFERENCES = {"boosted trees": boosted_trees, "baseline": baseline}

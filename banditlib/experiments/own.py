"""A custom data set."""

import numpy as np
from numpy.typing import ArrayLike

from banditlib.data.sources import compute_digest
from banditlib.errors import InputError


class OwnData:
    """A custom data set for `TrainingRun`.

    Parameters
    ----------
    name : str
        Its name in the records.
    inputs, test_inputs : array of shape (n, ...)
        Finite numbers. Images have their channels last.
    labels : array of int, shape (n,)
        The observed class indices, from 0, which are trained on. A run's `noise` changes more of them.
    test_labels : array of int
        The true classes of `test_inputs`; each class must occur.
    true_labels : array of int, shape (n,), optional
        The true classes of `inputs`. Only the oracle and the recorded metrics use them.

    Raises
    ------
    InputError
        If the shapes or the classes do not match, or an input is not finite.

    Examples
    --------
    >>> inputs, labels = np.eye(3), np.arange(3)
    >>> data = OwnData("toy", inputs, labels, inputs, labels)
    >>> data.size, data.class_count
    (3, 3)
    """

    def __init__(
        self,
        name: str,
        inputs: ArrayLike,
        labels: ArrayLike,
        test_inputs: ArrayLike,
        test_labels: ArrayLike,
        true_labels: ArrayLike | None = None,
    ) -> None:
        self.name, self.arrays = name, tuple(map(np.array, (inputs, labels, test_inputs, test_labels)))
        inputs, labels, test_inputs, test_labels = self.arrays
        self.has_true_labels = true_labels is not None
        self.true_labels = labels if true_labels is None else np.array(true_labels)
        for examples, targets in ((inputs, labels), (inputs, self.true_labels), (test_inputs, test_labels)):
            if targets.dtype.kind not in "iu" or targets.shape != examples.shape[:1] or not targets.size:
                raise InputError(
                    f"{name} needs one integer label for each example, got labels of {targets.dtype} and "
                    f"shape {targets.shape} for inputs of shape {examples.shape}"
                )
            if examples.dtype.kind not in "fiub" or not np.isfinite(examples).all():
                raise InputError(f"the inputs of {name} must be finite numbers")
        if inputs.shape[1:] != test_inputs.shape[1:]:
            raise InputError(f"{name} has examples of shapes {inputs.shape[1:]} and {test_inputs.shape[1:]}")
        training_classes = np.union1d(labels, self.true_labels)
        self.size, self.class_count = len(labels), int(training_classes[-1]) + 1
        if training_classes[0] < 0 or set(test_labels.tolist()) != set(range(self.class_count)):
            raise InputError(f"the test set of {name} must have each class from 0 to {self.class_count - 1}")
        for array in (arrays := (*self.arrays, self.true_labels)):
            array.flags.writeable = False  # the fingerprint must stay valid
        self.fingerprint = compute_digest(str([(a.dtype, a.shape) for a in arrays]).encode(), *arrays)

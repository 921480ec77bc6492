"""The hyperparameters of a training run."""

from dataclasses import dataclass

DECAY_FRACTIONS = (0.51, 0.77)  # fractions of the run: the paper's 40,000 and 60,000 of 78,200 steps


@dataclass(frozen=True)
class Recipe:
    """Training hyperparameters. The learning rate is divided by 10 at 51% and at 77% of the steps.

    The field names and values are part of a stored run's key.

    Parameters
    ----------
    epochs : int
    batch_size : int, default 128
    optimizer : {"sgd", "adam"}, default "sgd"
        SGD has momentum 0.9. `Trainer` raises `InputError` for any other name.
    learning_rate : float, default 0.1
        The initial learning rate.
    weight_decay : float, default 5e-4
    mixed_precision : bool, default False
        Autocast to bfloat16 on devices that support it.
    mixup : float, default 0
        The α of the Beta(α, α) distribution of mixup's coefficient. 0 disables mixup.

    Examples
    --------
    >>> from dataclasses import replace
    >>> recipe = replace(Recipe(epochs=60), optimizer="adam", learning_rate=1e-3)
    >>> recipe.epochs, recipe.batch_size, recipe.optimizer
    (60, 128, 'adam')
    """

    epochs: int
    batch_size: int = 128
    optimizer: str = "sgd"
    learning_rate: float = 0.1
    weight_decay: float = 5e-4
    mixed_precision: bool = False
    mixup: float = 0.0

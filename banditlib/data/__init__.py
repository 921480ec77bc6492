"""Public data sets, label encoding, label noise and augmentation."""

"""Finding, reviewing and correcting the label errors in a user's data."""

lazy from banditlib.audit.session import Audit as Audit  # so that `banditlib audit --help` needs no pandas

"""Subsamples are representative of periodically ordered data."""

import numpy as np
import pytest

from banditlib.audit.encoders import MULTILINGUAL_ENCODER, choose_text_encoder
from banditlib.samplers.statistics import SAMPLE_SIZE, ExampleStatistics
from banditlib.subsampling import subsample_indices


@pytest.mark.parametrize("index_count", [0, 1, 100, 101, 199, 10**9])
def test_indices_are_distinct_and_in_range(index_count):
    indices = subsample_indices(index_count, 100)
    assert len(indices) == min(index_count, 100)
    assert (np.diff([-1, *indices, index_count]) > 0).all()


@pytest.mark.parametrize("period", [2, 3, 10])
def test_sampler_statistics_cover_interleaved_classes(period):
    statistics = ExampleStatistics(period * SAMPLE_SIZE - 1, False)
    statistics.observation_counts[:] = 1
    fractions = np.bincount(statistics.sample_observed() % period, minlength=period) / SAMPLE_SIZE
    assert fractions == pytest.approx(1 / period, abs=0.01)


def test_encoder_selection_detects_interleaved_languages():
    assert choose_text_encoder(["this is the house", "das Haus steht dort"] * 1500) == MULTILINGUAL_ENCODER

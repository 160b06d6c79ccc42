import numpy as np
import pytest
from scipy import stats

from autonode.support import mixtures

GRID = np.linspace(-25, 25, 20_001)
STEP = GRID[1] - GRID[0]
MIXTURE = mixtures.from_parameters(np.array([[0.2, 0.5, 0.3]]), np.array([[-2.0, 0.5, 3]]), np.log([[0.3, 1, 2]]))
GRID_MIXTURES = np.repeat(MIXTURE, len(GRID), 0)


def test_density_cdf_mean_and_quantiles_are_consistent():
    density = np.exp(mixtures.compute_log_density(GRID_MIXTURES, GRID))
    np.testing.assert_allclose(density.cumsum() * STEP, mixtures.compute_cdf(GRID_MIXTURES, GRID), atol=1e-3)
    assert mixtures.compute_mean(MIXTURE)[0, 0] == pytest.approx(density @ GRID * STEP, abs=1e-4)
    assert mixtures.compute_cdf(MIXTURE, mixtures.compute_quantile(MIXTURE, 0.17))[0] == pytest.approx(0.17)


@pytest.mark.parametrize("error", [1e-6, 0.7])
def test_crps_matches_numerical_integration(error):
    cdf, label_cdf = mixtures.compute_cdf(GRID_MIXTURES, GRID), stats.norm.cdf(GRID, 1.001, error)
    expected = (cdf**2 - 2 * cdf * label_cdf + label_cdf).sum() * STEP
    assert mixtures.compute_crps(MIXTURE, np.array([1.001]), np.array([error]))[0] == pytest.approx(expected, abs=2e-3)


def test_combining_averages_densities_and_padding_preserves_them():
    normal, value = mixtures.from_parameters(1, np.array([4.0]), np.array([0.0])), np.array([2.5])
    densities = np.exp(mixtures.compute_log_density(mixtures.concatenate_rows([MIXTURE, normal]), value.repeat(2)))
    assert densities[1] == pytest.approx(stats.norm.pdf(2.5, 4))
    combined = mixtures.combine_weighted([(0.25, MIXTURE), (0.75, normal)])
    assert np.exp(mixtures.compute_log_density(combined, value))[0] == pytest.approx(densities @ [0.25, 0.75])

import numpy as np
import pytest
from scipy import stats
from scipy.optimize import approx_fprime

from cellchoir.deconvolution.methods.vscrnaseq import sampler
from cellchoir.deconvolution.methods.vscrnaseq.density import LOG_SCALE_SD, Model, compute_energy, convert_to_amounts
from cellchoir.deconvolution.methods.vscrnaseq.transcriptome import compute_conditional_means


def draw_from_model(rng, base, n_genes=40):
    """Draw every parameter from its prior, then the virtual counts and the bulk."""
    means = rng.lognormal(3, 1.5, (len(base), n_genes))
    variances = (0.3 * means) ** 2
    alpha, beta, phi = np.abs(rng.normal(size=3))
    r, c = rng.dirichlet(alpha * base), rng.lognormal(0, LOG_SCALE_SD)
    y = rng.normal(c * r @ rng.normal(means, phi * np.sqrt(variances)), beta)
    return Model(y, means, variances, base, 0.0), r, phi


def compute_reference_energy(position, steps, model):
    z, (alpha, beta, phi) = position[:-3], np.exp(position[-3:])
    x = convert_to_amounts(z, steps)
    slopes = (convert_to_amounts(z + 1e-6, steps) - convert_to_amounts(z - 1e-6, steps)) / 2e-6
    mean, c = x @ model.means, x.sum()
    sd = np.sqrt(beta**2 + model.unit * mean + phi**2 * x**2 @ model.variances)
    return -(
        stats.norm.logpdf(model.y, mean, sd).sum()
        + stats.dirichlet.logpdf(x / c, alpha * model.base)
        + stats.lognorm.logpdf(c, LOG_SCALE_SD)
        - (len(x) - 1) * np.log(c)
        + stats.halfnorm.logpdf([alpha, beta, phi]).sum()
        + np.log(slopes).sum()
        + position[-3:].sum()
    )


def test_density_and_gradient_match_scipy():
    rng = np.random.default_rng(0)
    model = draw_from_model(rng, np.array([2.4, 0.5, 0.1]))[0]._replace(unit=0.5)
    steps, positions = np.array([0.3, 0.2, 0.5]), rng.normal(0, 0.8, (5, 6))
    offsets = [
        compute_energy(position, steps, model)[1] - compute_reference_energy(position, steps, model)
        for position in positions
    ]
    np.testing.assert_allclose(offsets, offsets[0], atol=1e-5)
    for position in positions:
        numeric = approx_fprime(position, lambda p: compute_energy(p, steps, model)[1], 1e-7)
        np.testing.assert_allclose(compute_energy(position, steps, model)[0], numeric, rtol=1e-3, atol=1e-3)


def test_an_interrupt_stops_the_sampler(monkeypatch):
    rng, calls = np.random.default_rng(0), iter(range(1500))

    def raise_interrupt(*arguments):
        if next(calls, None) == 1499:
            raise KeyboardInterrupt
        return compute_energy(*arguments)

    monkeypatch.setattr(sampler, "compute_energy", raise_interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        sampler.sample_posterior(draw_from_model(rng, np.ones(3))[0], 400, rng)
    assert any(entry.name == "sample_chains" for entry in raised.traceback)


def test_sampler_is_calibrated_on_data_from_the_model(monkeypatch):
    """The truth's rank among the posterior draws is uniform if the sampler is right."""
    # Short chains make many data sets affordable. Their R-hat is noisy, so it must not trigger a second run.
    monkeypatch.setattr(sampler, "N_CHAINS", 2)
    monkeypatch.setattr(sampler, "_GOOD_R_HAT", np.inf)
    rng, ranks = np.random.default_rng(0), []
    for _ in range(60):
        model, r, phi = draw_from_model(rng, np.ones(3))
        posterior = sampler.sample_posterior(model, 50, rng)
        # Fractions underflow to 0 or round to 1 when alpha is tiny, so ties are broken at random.
        draws, truth = posterior.fractions[:, 0].round(12), r[0].round(12)
        of_fraction = np.mean(draws < truth) + rng.uniform() * np.mean(draws == truth)
        ranks.append((of_fraction, np.mean(posterior.hyperparameters[:, 2] < phi)))
    assert stats.kstest(ranks, "uniform").pvalue.min() > 0.01
    assert np.mean(np.abs(np.array(ranks) - 0.5) < 0.45) == pytest.approx(0.9, abs=0.08)


def test_chains_recover_a_correlated_normal_distribution(monkeypatch):
    centre, root = np.array([1.0, -2]), np.array([[1.0, 0], [2, 0.5]])
    precision = np.linalg.inv(root @ root.T)
    monkeypatch.setattr(
        sampler, "compute_energy", lambda x, *_: (slope := precision @ (x - centre), slope @ (x - centre) / 2)
    )
    positions, _ = sampler._run_chains(
        None, None, centre, root, starts=np.zeros((2, 2)), n_draws=300, rng=np.random.default_rng(0)
    )
    np.testing.assert_allclose(np.cov(np.concatenate(positions).T), root @ root.T, rtol=0.25)
    assert np.abs(np.diff(positions, axis=1)).mean() > 1


def test_one_stray_chain_in_one_parameter_shows_in_the_diagnostics():
    positions = np.random.default_rng(0).normal(size=(4, 200, 5))
    positions[0, :, 1] += 3
    posterior = sampler._summarise_chains(positions, np.ones(2), 0)
    assert posterior.r_hat > 1.3
    assert posterior.ess < 50


def test_closed_form_is_the_nearest_split_that_adds_up():
    rng = np.random.default_rng(0)
    means, x = rng.uniform(50, 100, (3, 20)), np.array([0.5, 0.3, 0.2])
    variances, y = rng.uniform(1, 4, (3, 20)), x @ means + rng.normal(size=20)
    found, gamma = compute_conditional_means(y, x, means, variances)
    assert gamma == 1e-5
    np.testing.assert_allclose(x @ found, y)
    for g in range(20):
        # With so little noise, X is the nearest point to its prior mean that adds up to y.
        scaled = np.linalg.lstsq((x * np.sqrt(variances[:, g]))[None], [y[g] - x @ means[:, g]])[0]
        np.testing.assert_allclose(found[:, g], means[:, g] + np.sqrt(variances[:, g]) * scaled)

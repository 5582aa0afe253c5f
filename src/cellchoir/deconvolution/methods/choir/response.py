"""How the reference's profiles respond to program scores."""

from typing import NamedTuple, Self

import numpy as np

# A falling gene levels off at about this part of its reference level, or of the prior if that is less.
_SOFTNESS = 0.25
_MAX_SHIFT = 12.0  # Far beyond any fold change; it keeps a diverging step finite.
_FLOOR = 10.0  # Per million.


class Response(NamedTuple):
    """ln(P + prior) = ln(reference + prior) + loadings . z - offsets, which is the scale of the factor model."""

    loadings: np.ndarray  # (n_types, n_factors, n_genes)
    loading_variances: np.ndarray  # (n_types, n_factors, n_genes)
    offsets: np.ndarray  # (n_types, n_genes): how far the reference lies above the model's mean sample.
    priors: np.ndarray  # (n_types, n_genes): what the model added before taking logs; 0 for a gene that does not move.
    states: np.ndarray  # (n_types, n_factors): the scores of the reference's cells.

    def select_genes(self, genes: np.ndarray) -> Self:
        """Keep some genes, by position."""
        return self._replace(**{name: getattr(self, name).take(genes, axis=-1) for name in self._fields[:-1]})

    def shift_profiles(self, profiles: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the profiles at scores z, and their derivatives by loadings . z: (n_samples, n_types, n_genes) each.

        Taking the prior off again could leave less than nothing, so a hyperbola rounds the result off above zero.
        """
        shift = np.clip((z @ self.loadings).transpose(1, 0, 2) - self.offsets, -_MAX_SHIFT, _MAX_SHIFT)
        bend = (_SOFTNESS * np.minimum(profiles, self.priors)) ** 2
        raised = (profiles - bend / profiles + self.priors) * np.exp(shift)
        straight = raised - self.priors
        root = np.sqrt(straight**2 + 4 * bend)
        moved = (straight + root) / 2
        return moved, raised * moved / root

    def compute_variance(self, profiles: np.ndarray, noise: np.ndarray, moved: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return the variance of `moved`, from the `noise` of the log of `profiles` and from the loadings' error."""
        from_loadings = ((z - self.states[:, None]) ** 2 @ self.loading_variances).transpose(1, 0, 2)
        from_reference = noise * (profiles / (profiles + self.priors)) ** 2
        return np.asarray((moved + self.priors) ** 2 * (from_reference + from_loadings))

    def compute_added_rna(self, profiles: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Return what the scores add to the sum of each profile, as (n_samples, n_types)."""
        genes = np.flatnonzero(self.loadings.any(axis=(0, 1)))
        moving, before = self.select_genes(genes), profiles[:, genes]
        return np.vstack([(moving.shift_profiles(before, scores[None])[0] - before).sum(axis=2) for scores in z])

    def rate_genes(self, profiles: np.ndarray) -> np.ndarray:
        """Rate how strongly each factor shows in each gene of an even mixture, as (n_factors, n_genes)."""
        levels = (profiles + self.priors)[:, None]
        change = np.abs((levels * self.loadings).mean(axis=0))
        error = np.sqrt((levels**2 * self.loading_variances).sum(axis=0)) / len(profiles)
        return np.asarray(change / (profiles.mean(axis=0) + _FLOOR + 4 * error))

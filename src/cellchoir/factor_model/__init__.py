"""Variational group factor analysis: inference, rank selection, the model class and MOFA files."""

"""Scores of new samples under a fitted model, and their classification."""

"""Sample metadata, donors, reference levels, formulas and the choice of test."""

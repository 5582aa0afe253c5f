"""Delimited text and workbooks as labelled tables."""

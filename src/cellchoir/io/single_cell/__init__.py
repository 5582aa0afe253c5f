"""Single-cell files as labelled count matrices that are streamed."""

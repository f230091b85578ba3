"""Calibration, INT8 and FP16 graphs, and the search for a precision plan."""

"""Metrics, drift and timing."""

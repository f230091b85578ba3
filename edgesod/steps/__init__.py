"""The steps that pipeline.py runs: what to calibrate and judge on, the graphs per target, and the verdict."""

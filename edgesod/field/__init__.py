"""`edgesod predict`: from files and cameras to result files."""

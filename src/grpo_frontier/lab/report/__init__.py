"""The report: run folders in, and one page out that says which setting to run."""
